"""Check that tasks are kept from each other's CPUs and memory, with real cgroups and a machine that really runs out.

Alice and Carol each have a worker under systemd, as services.py leaves them.
"""

import json

GREED = "python3 -S /usr/local/guest/greed.py"
LEAST_SHARE = 0.85


def _submit(machine, account, arguments):
    return machine.run(account, f"taskyard submit {arguments} 2>/dev/null")


def _last_attempt(machine, account, job):
    """Wait for a job, and return its last attempt."""
    shown = machine.run(account, f"taskyard wait {job} >/dev/null 2>&1; taskyard show {job} --json")
    return json.loads(shown)["tasks"][0]["attempts"][-1]


def _workers(machine):
    return {each["name"]: each for each in json.loads(machine.run("alice", "taskyard workers --json"))}


def _controls(worker):
    return worker["cpu_control"], worker["memory_control"]


def _share(machine, name):
    """Return how many cores the loops of a task get: of the time that is left for tasks, and of all the time."""
    return tuple(map(float, machine.run("root", f"{GREED} share /tmp/{name}.loops").split()))


def share_cpus(machine):
    """Within an account the weights do it. Between two, the greedy task is also confined to one core."""
    assert {_controls(each) for each in _workers(machine).values()} == {("cgroup", "cgroup")}
    greedy = _submit(machine, "alice", f"--cpus 1 -- {GREED} spin 6 /tmp/greedy.loops")
    shares = {"the greedy task alone": _share(machine, "greedy")}
    for account, mask in (("alice", "3"), ("carol", "1")):
        calm = _submit(machine, account, f"--cpus 1 -- {GREED} spin 1 /tmp/{account}.loops")
        shares[f"a task of {account} beside it"] = _share(machine, account)
        assert machine.run("root", "taskset -p $(cut -d' ' -f1 /tmp/greedy.loops)").split()[-1] == mask
        machine.run(account, f"taskyard cancel {calm} 2>/dev/null")
    machine.run("alice", f"taskyard cancel {greedy} 2>/dev/null")
    summary = "; ".join(f"{who} gets {net:.2f} cores ({gross:.2f} in all)" for who, (net, gross) in shares.items())
    alone, *beside = (net for net, _ in shares.values())
    assert min(beside) >= LEAST_SHARE and alone >= 2 * LEAST_SHARE, summary
    return summary


def limit_memory(machine, worker="alice@guest"):
    """The kernel also counts a file in /dev/shm, which belongs to no process. The next task does not pay for it."""
    options = f"--on {worker} --mem 64M"
    job = _submit(machine, "alice", f"{options} -- dd if=/dev/zero of=/dev/shm/filler bs=1M count=200")
    after = _submit(machine, "alice", f"{options} --after-any {job} -- python3 -S -c 'b\"x\" * (40 << 20)'")
    attempt = _last_attempt(machine, "alice", job)
    assert attempt["cause"] == "memory-limit" and "kernel" in attempt["detail"], attempt
    attempt = _last_attempt(machine, "alice", after)
    assert attempt["state"] == "succeeded", attempt
    machine.run("alice", "rm /dev/shm/filler")


def run_out_of_memory(machine):
    """The neighbours have no --mem either, and one of them is large enough to be its own worker's choice."""
    holds = 'python3 -S -c \'import os, time\nx = b"x" * ({} << 20)\nopen("{}", "w")\n'
    holds += 'while not os.path.exists("/tmp/go"): time.sleep(0.5)\''
    sizes = {"alice": 200, "carol": 20}
    jobs = {
        each: _submit(machine, each, "--cpus 0.5 -- " + holds.format(sizes[each], f"/tmp/{each}-holds"))
        for each in sizes
    }
    machine.until("root", "[ -e /tmp/alice-holds -a -e /tmp/carol-holds ]")
    kills = "grep oom_kill /proc/vmstat"
    before = machine.run("root", kills)
    attempt = _last_attempt(machine, "carol", _submit(machine, "carol", f"-- {GREED} eat"))
    assert attempt["cause"] == "out-of-memory" and attempt["number"] == 1, attempt
    machine.run("root", "touch /tmp/go")
    for account, job in jobs.items():
        neighbour = _last_attempt(machine, account, job)
        assert (neighbour["state"], neighbour["number"]) == ("succeeded", 1), neighbour
    assert machine.run("root", kills) == before, "the kernel had to act"
    return attempt["detail"]


def start_other_workers(machine):
    """A worker that is started by hand gets a cgroup if its account lingers. A root worker needs a delegated unit."""
    for account in ("bob", "carol"):
        join = machine.run("alice", f"taskyard token create hand-{account} --user {account}")
        start = f"TASKYARD_JOIN='{join}' nohup taskyard worker --name hand-{account} >worker.log 2>&1"
        machine.run(
            account, f"{start} & until grep -qs attached worker.log; do kill -0 $! || exit; sleep 1; done", login=True
        )
    join = machine.run("alice", "taskyard token create box --role worker")
    machine.run("root", f"systemd-run -q -u box -p Delegate=yes -E TASKYARD_JOIN='{join}' taskyard worker --name box")
    machine.until("alice", "taskyard workers | grep -w box")
    workers = _workers(machine)
    assert _controls(workers["hand-bob"]) == ("affinity", "sampling"), workers
    assert _controls(workers["hand-carol"]) == _controls(workers["box"]) == ("cgroup", "cgroup"), workers
    limit_memory(machine, "box")
    machine.run("root", f"kill {workers['hand-bob']['pid']} {workers['hand-carol']['pid']} && systemctl stop box")
