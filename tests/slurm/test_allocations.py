"""`salloc`, `srun --jobid` and `--multi-prog`, as far as the comparison with Slurm does not show them."""

import os
import signal
import subprocess

import pytest

from taskyard.model.errors import BadInput
from taskyard.slurm.job_steps import multi_prog
from tests.rig import until
from tests.slurm.lab import Lab


def test_salloc_runs_its_command_here_and_its_steps_on_the_nodes(lab):
    lab.rig.add_worker("v", "--cpus", 4, "--gpus", "none", "--host", "other")
    script = """
    echo $SLURM_JOB_ID $SLURM_TASKS_PER_NODE ${TASKYARD_JOB_ID:-here}; mkdir sub; cd sub; export WORD=late
    srun sh -c 'echo $SLURM_PROCID $TASKYARD_RANK $WORD $(basename $PWD)' | sort
    echo typed | srun -n1 cat; exit 3
    """
    done = lab.run("salloc", "-N2", "-n3", "sh", "-c", script, status=3)
    assert done.stdout.splitlines() == ["1 2,1 here", "0 0 late sub", "1 0 late sub", "2 1 late sub", "typed"]
    assert done.stderr.splitlines()[-2:] == [
        "salloc: Granted job allocation 1",
        "salloc: Relinquishing job allocation 1",
    ]
    assert lab.lines("sacct", "-nPo", "State,ExitCode,JobName") == ["FAILED|3:0|sh"]


def test_salloc_leaves_no_job_behind_when_it_gives_up_or_is_stopped(lab):
    assert "Granted job allocation 1" in lab.run("salloc", "--no-shell", "-c4").stderr
    assert "nodes are busy" in lab.run("salloc", "--immediate", "true", status=1).stderr
    options = {"env": lab.env, "stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([lab.folder / "salloc", "true"], **options) as waiting:
        assert waiting.stderr.readline() == "salloc: Pending job allocation 3\n"
        waiting.send_signal(signal.SIGINT)
        assert "interrupted" in waiting.stderr.read()
    lab.client.cancel(1)
    with subprocess.Popen([lab.folder / "salloc", "-K", "sleep", "600"], **options) as running:
        until(lambda: "Granted" in running.stderr.readline())
        lab.client.cancel(4)
        assert "has been revoked" in running.stderr.read()
    assert (waiting.returncode, running.returncode) == (1, 128 + signal.SIGTERM)
    assert [lab.client.job(id).wait() for id in range(1, 5)] == ["cancelled"] * 4


def test_salloc_gives_a_shell_from_which_srun_gives_another(lab, terminal):
    terminal.begin(f"PS1=held'> ' {lab.folder}/salloc --gres=gpu:1 bash --norc")
    terminal.read_until("held> ")
    terminal.begin("srun --pty sh -c 'test -t 0 && echo job $SLURM_JOB_ID has $CUDA_VISIBLE_DEVICES'; exit")
    terminal.read_until("job 1 has 5")
    terminal.finish()
    assert lab.client.job(1).state == "succeeded"


def test_srun_joins_a_member_or_a_job_of_taskyards_own(lab):
    array, own = lab.submit("-a", "4,6", "--wrap", "exec sleep 600"), lab.rig.submit(["sleep", "600"])
    until(lambda: (array.show().counts, own.state) == ({"running": 2}, "running"))
    member = lab.client.show(array.id).serials.of(6)
    assert lab.lines("srun", f"--jobid={member}", "printenv", "SLURM_ARRAY_TASK_ID", "SLURM_STEP_ID") == ["6", "0"]
    assert lab.lines("srun", "--jobid=2", "--overlap", "printenv", "TASKYARD_JOB_ID") == ["2"]
    assert lab.run("srun", "--jobid=1_4", "-n2", "true", status=1).stderr.startswith("srun: error: the step asks for 2")
    assert "such as 1_4" in lab.run("srun", "--jobid=1", "true", status=1).stderr
    assert "job 9 is not running" in lab.run("srun", "--jobid=9", "true", status=1).stderr


def test_an_admins_environment_stays_out_of_another_users_job(site):
    site.rig.add_worker("w", "--cpus", 2, "--gpus", "none", "--shared")
    admin, alice, bob = Lab(site.rig), Lab(site.user("alice")), Lab(site.user("bob"))
    job = alice.submit("--wrap", "exec sleep 600")
    until(lambda: job.state == "running")
    step = "srun", "--jobid=1", "sh", "-c", "echo ${SECRET:-unset}"
    assert [each.lines(*step, env={"SECRET": "seen"}) for each in (alice, admin)] == [["seen"], ["unset"]]
    assert "alice" in bob.run(*step, status=1).stderr


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("0 a", "no program for task 1"),
        ("0-1 a\n1 b", "line 2 .* task 1 already has"),
        ("0-999999999 a", "no task 999999999"),
        ("1-0 a", "not a range"),
        ("*", "names no program"),
        ("* echo 'a", "quote is not closed"),
    ],
)
def test_a_bad_file_of_programs_is_refused(tmp_path, text, complaint):
    (path := tmp_path / "programs").write_text(text)
    with pytest.raises(BadInput, match=complaint):
        multi_prog.Programs(os.fspath(path)).check(2)
