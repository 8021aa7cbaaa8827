"""`python -m tests.store.keeping`, as root: have this release write a store of each kind, and keep them in kept/.

Each archive has the store's folder, a dump if it is PostgreSQL, and all that its server said of it. They are written on
a made-up machine, so that they name nothing of the real one.
"""

import ctypes
import hashlib
import json
import shutil
import socket
import sys
import tarfile
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec

import taskyard
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.states import State
from taskyard.system.home import lock_holder
from tests.machines import Machine, Served
from tests.postgresql import PostgreSQL
from tests.rig import kill, until
from tests.store.places import KINDS

KEPT = Path(__file__).with_name("kept")
_SETTINGS = {"max_memory_percent": 100, "order": "fifo", "queues.night.weight": 2.5, "queues.night.max_time": "2h"}
_SETTINGS |= {"queues.long.weight": 1}
_HOST = socket.gethostname()
_CLONE_NEWUTS = 0x04000000
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_CALLS = """
import sys, taskyard, taskyard.client.calls.executor, cloudpickle, pkgutil, xxhash
pool = taskyard.Executor(detach=True, name="calls", clean_env=True)
sys.executable, sys.path = "/usr/bin/python3", []
futures = [pool.submit(pow, 2, 10), pool.submit(bytes, 100_000), pool.submit(len, b"x" * 100_000)]
assert [future.result() for future in futures] == [1024, bytes(100_000), 100_000]
assert pool.submit(len, futures[1]).result() == 100_000
pool.shutdown()
"""
_SNAPSHOT = """
mkdir /tmp/project && cd /tmp/project && git init -q && echo 'echo as submitted' > say.sh && git add . &&
git -c user.name=A -c user.email=a@lab.example commit -qm Say && echo 'echo with changes' >> say.sh &&
taskyard submit --name snapshot --snapshot --hold --clean-env -- sh say.sh
"""
_FAR = "2100-01-01"  # so that nothing comes due while a later release reads the store


def everything(client):
    """As JSON would give it back, less what depends on when it is asked."""
    jobs = [client.show(job.id, env=True) for job in client.jobs(all=True)]
    kept = [client.job(job.id) for job in jobs if not job.pruned]
    said = {
        "jobs": [msgspec.structs.replace(job, reason=None) for job in jobs],
        "output": {job.id: [job.logs("stdout"), job.logs("stderr")] for job in kept},
        "results": [_digest(value) for job in jobs if job.name == "calls" for value in client.job(job.id).results()],
        "settings": {name: value for name, value in client.config().items() if name in _SETTINGS},
        "tokens": [(token.name, token.role, token.user) for token in client.tokens()],
        "usage": [row for row in client.usage("36500d").rows if row.queue != "long"],
        "workers": [(worker.name, worker.user, worker.host, worker.cpus_used) for worker in client.workers()],
        "bookings": [msgspec.structs.replace(each, starts_in=0, ends_in=0) for each in client.bookings()],
        "schedules": client.schedules(),
        "services": [(service.name, service.user) for service in client.services()],
    }
    said = json.loads(msgspec.json.encode(said))
    for job in said["jobs"]:
        if job["state"] in ("running", "paused"):  # only a connected worker reports live use
            del job["usage"], job["allocated"], job["tasks"][0]["attempts"][0]["usage"]
    return said


def _digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()


def fill(server, root):
    """Returns alice's token."""
    join = server.token("alice")
    server.token("machines", "worker")
    admin, alice = server.client, server.client_with(join)
    options = "--shared", "--no-shared-files", "--cpus", 2, "--mem", "4G", "--gpus", "none"
    worker = server.add_worker(root, "box", *options)

    def submit(name, shell, client=alice, **options):
        return client.submit(shell=shell, name=name, cwd="/tmp", clean_env=True, **options)

    submit("pruned", "echo gone").wait()
    admin.prune("0s")
    array = submit("array", "echo {}; printf '\\377{}' >&2", array="1-9:2", env={"GIVEN": "é"}, queue="night")
    failed = submit("failed", "echo $TASKYARD_ATTEMPT; [ {} = good ]", admin, each=["good", "bad"], retries=1)
    ending = [
        submit("after each", "seq 2000", array="1-9:2", after_each=array, key="once", mem="1G"),
        submit("skipped", "true", after=failed),
        submit("timed out", "sleep 99", time="100ms"),
        submit("grid", "echo {rate} {seed}", grid={"rate": "0.1,0.01", "seed": "1-2"}),
    ]
    admin.wait([array, failed, *ending])
    root.python(_CALLS)
    submit("cancelled", "true", hold=True).cancel()
    lost = submit("lost", "kill -9 $PPID; sleep 99", rerun="never")  # its keeper
    lost.wait()
    held = submit("held", 'echo {} "$GIVEN"', each=["a b", "c"], env={"GIVEN": "given"}, hold=True)
    submit("waiting", "echo after", after=held)
    root.run("sh", "-c", _SNAPSHOT)
    submit("nightly", "true", every="0 2 * * *", timezone="Europe/Berlin", begin=_FAR)
    admin.reserve("box", start=_FAR, until=f"{_FAR} 12:00", user="alice", reason="A deadline")
    alice.start_service("idle", ["sleep", "999"], replicas="0-2", cwd="/tmp", clean_env=True)
    running = submit("running", "echo begun; [ $TASKYARD_ATTEMPT = 2 ] || sleep 999", queue="long")
    until(running.logs)
    paused = submit("paused", "echo begun; [ $TASKYARD_ATTEMPT = 2 ] || sleep 999", queue="long")
    until(paused.logs)
    alice.pause(paused)
    assert {job.state for job in admin.jobs(all=True)} == set(State) and worker.poll() is None
    return parse_endpoint(join).token


def write(kind, folder):
    with ExitStack() as stack:
        postgresql = stack.enter_context(closing(PostgreSQL())) if kind == "postgresql" else None
        machine = Machine("lab", [postgresql.dir] if postgresql else [])
        stack.callback(machine.switch_off)
        root, store = machine.root, postgresql.new_database() if postgresql else "sqlite"
        root.run("mount", "--bind", root.write("boot", "00000000-0000-4000-8000-000000000000\n", 0o644), _BOOT_ID)
        root.cli("server", "start", "--no-worker", "--store", store, "--listen", "127.0.0.1:0")
        server = Served(root, _SETTINGS)
        said = {"token": fill(server, root), "everything": everything(server.client)}
        kill(lock_holder(root.dir / "state/server.lock"))  # so that SQLite's write-ahead log is kept too
        shutil.copytree(root.dir / "state/store", folder / "store", ignore=shutil.ignore_patterns("spare"))
        (folder / "said.json").write_text(json.dumps(said, indent=1))
        if postgresql:
            (folder / "dump.sql").write_bytes(postgresql.run("pg_dump", store, "--no-owner"))


def _check_nameless(folder):
    names = sys.prefix, sys.base_prefix, str(KEPT.parents[2]), Path(_BOOT_ID).read_text().strip(), "taskyard-pg-"
    for path in filter(Path.is_file, folder.rglob("*")):
        for name in (*(name for name in names if name != "/usr"), f'"{_HOST}"'):
            content = path.read_bytes()
            assert name.encode() not in content and name.encode().hex().encode() not in content, f"{path} has {name}"


def _ownerless(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    # A job records the host that submitted it, so this process takes a made-up name in a namespace of its own.
    if ctypes.CDLL(None).unshare(_CLONE_NEWUTS) != 0:
        sys.exit("error: cannot make a namespace. Run this as root.")
    socket.sethostname("laptop")
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            write(kind, Path(folder))
            _check_nameless(Path(folder))
            with tarfile.open(KEPT / f"{taskyard.__version__}-{kind}.tar.xz", "w:xz") as archive:
                archive.add(folder, ".", filter=_ownerless)
            print(archive.name)
