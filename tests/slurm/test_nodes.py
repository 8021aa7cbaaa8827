"""Scripts on several nodes, and on workers that lack the submitter's commands."""

import shutil
import subprocess
import sys

import pytest

from tests.rig import is_alive, kill, until
from tests.server.scripts import await_file


@pytest.fixture
def pair(lab):
    lab.rig.add_worker("v", "--cpus", 4, "--gpus", "1,2", "--host", "other")
    return lab


def test_a_script_runs_once_and_its_steps_on_every_node(pair):
    script = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2 --gpus-per-node=2 -o log
hosts=($(scontrol show hostnames)); export WORD=$'caf\\xe9'; mkdir sub; cd sub
echo ${hosts[@]} $SLURM_NTASKS $SLURM_TASKS_PER_NODE "$1"
srun --gpu-bind=single:1 sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES' | sort
srun -N1 -n1 -w ${hosts[1]} sh -c 'echo $TASKYARD_RANK $(basename $(pwd)) $(printf $WORD | wc -c) >&2; exit 3'; echo $?
srun -n3 -l -o all printenv SLURM_TASKS_PER_NODE; sort all
srun -N2 -n2 -o own.%t printenv SLURM_NODEID; cat own.0 own.1
meet='touch at$TASKYARD_RANK; until [ -e at0 -a -e at1 ]; do sleep 0.05; done'
srun -N1 -n2 sh -c "$meet" & srun -N1 -n2 sh -c "$meet" & wait
srun -K sh -c '[ $SLURM_PROCID = 0 ] && exit 1; exec sleep 600' 2> /dev/null; echo $?
srun -N3 true 2>&1 | cut -d, -f1
"""
    (pair.dir / "log").write_text("old\n")
    (pair.dir / "job.sh").write_text(script)
    job = pair.submit("job.sh", "a b")
    state, (head, *lines) = job.wait(), pair.rig.lines("log")
    hosts, gpus = head.split()[:2], {"box": "57", "other": "12"}
    assert (state, sorted(hosts), head.split()[2:]) == ("succeeded", ["box", "other"], ["4", "2(x2)", "a", "b"]), lines
    assert lines == [
        *(f"{rank} {rank % 2} {hosts[rank // 2]} {gpus[hosts[rank // 2]][rank % 2]}" for rank in range(4)),
        *("1 sub 4", "3", "0: 2,1", "1: 2,1", "2: 2,1", "0", "1", "143", "srun: error: the step asks for 3 nodes"),
    ]
    assert not list(pair.dir.glob(".slurm-*"))
    assert pair.run("scontrol", "write", "batch_script", job, "-").stdout == script
    assert pair.lines("sacct", "-nPo", "State,NNodes,NodeList") == [f"COMPLETED|2|{','.join(hosts)}"]


def test_a_script_on_several_nodes_is_signalled_requeued_and_fails_as_one(pair):
    script = """#!/bin/bash
    [ $SLURM_RESTART_COUNT ] && { srun touch again; exit 7; }
    trap 'srun sh -c "touch saved\\$SLURM_NODEID"; scontrol requeue $SLURM_JOB_ID' USR1
    srun --overlap sh -c 'touch up$SLURM_NODEID; exec sleep 600' &
    while :; do sleep 0.1; done
    """
    pair.client.config(kill_grace="1h")  # so that a node that waited for KILL would hang the test
    job = pair.submit("-N2", input=script)
    until(lambda: len(list(pair.dir.glob("up?"))) == 2 and job.show().counts == {"running": 2})
    pair.run("scancel", "-b", "-s", "USR1", job)
    assert job.wait() == "failed"
    assert pair.lines("sacct", "-nPo", "State,ExitCode") == ["FAILED|7:0"]
    assert sorted(path.name for path in pair.dir.iterdir()) == [
        "again",
        "saved0",
        "saved1",
        "slurm-1.out",
        "up0",
        "up1",
    ]


def test_a_worker_supplies_the_commands_where_the_submitters_are_out_of_reach(lab):
    lab.rig.add_worker("apart", "--cpus", 2, "--gpus", "none", "--host", "pod", "--no-shared-files")
    assert sorted(lab.lines("srun", "-w", "pod", "-n2", "printenv", "SLURM_PROCID")) == ["0", "1"]
    line = f"{await_file('go$SLURM_JOB_ID')}; srun -n1 squeue -h -j $SLURM_JOB_ID -o %N; command -v sbatch"
    jobs = [lab.submit("-H", "-D", lab.dir, "-w", host, "--wrap", line) for host in ("pod", "box")]
    shutil.rmtree(lab.folder)
    for job, host in zip(jobs, ("pod", "box"), strict=True):
        job.release()
        lab.rig.wait_for(job, "running")  # until then, squeue names no host
        (lab.dir / f"go{job}").touch()
        state, lines = job.wait(), lab.rig.lines(f"slurm-{job}.out")
        assert (state, lines[0]) == ("succeeded", host)
        assert not shutil.which(lines[1])


def test_a_step_on_another_node_gets_its_input_umask_and_limits_and_ends_with_its_srun(pair):
    script = """#!/bin/bash
    there="srun -N1 -n1 -w $(scontrol show hostnames | tail -1)"
    seq 500000 > numbers; $there -i numbers wc -l; cat numbers | $there cmp - numbers && echo same
    yes | $there head -1
    (umask 027; ulimit -Sn 200; $there sh -c 'umask; ulimit -n')
    $there sh -c 'echo $$ > pid; while echo on; do sleep 0.05; done' | head -1
    while kill -0 $(cat pid) 2> /dev/null; do sleep 0.05; done
    """
    job = pair.submit("-N2", "-o", "log", input=script)
    assert (job.wait(60), pair.rig.lines("log")) == ("succeeded", ["500000", "same", "y", "0027", "200", "on"])
    assert "input reaches no task" in pair.run("srun", "-N2", "true", input="hello").stderr


def test_a_killed_step_leaves_none_of_its_tasks_on_another_node(pair):
    (pair.dir / "task.sh").write_text("""echo $$ > new$SLURM_PROCID; mv new$SLURM_PROCID pid$SLURM_PROCID
    until [ -e pid0 -a -e pid1 ]; do sleep 0.05; done
    while echo on; do sleep 0.05; done
    """)
    script = f"""#!/bin/bash
    srun -N1 -n2 -w $(scontrol show hostnames | tail -1) sh task.sh | head -1
    touch closed; {await_file("go")}
    """
    job = pair.submit("-N2", "--ntasks-per-node=2", input=script)
    until((pair.dir / "closed").exists)
    pids = [int((pair.dir / f"pid{rank}").read_text()) for rank in range(2)]
    until(lambda: not any(map(is_alive, pids)), "the step's tasks to die")
    (pair.dir / "go").touch()
    assert job.wait() == "succeeded"


def test_a_node_outlasts_its_clients_patience_with_the_server(rig):
    program = """if True:
        from taskyard.client import Client, connection
        from taskyard.slurm import node
        connection._OUTAGE_SECONDS = connection._TASK_OUTAGE_SECONDS = 0.01
        ended = node._watch_for_end("1.0")
        print(flush=True)
        ended.wait()
        print(Client().show(1).state)
    """
    job = rig.start(worker=False).submit(["true"])
    env = rig.env | {"TASKYARD_JOB_ID": "1"}
    with subprocess.Popen([sys.executable, "-c", program], env=env, stdout=subprocess.PIPE, text=True) as node:
        node.stdout.readline()
        kill(rig.server_pid)
        rig.start(worker=False).client.cancel(job.id)
        assert node.stdout.read() == "cancelled\n"
