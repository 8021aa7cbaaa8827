"""What the comparison with Slurm cannot show: accounting, refusals, and several users."""

import signal
import subprocess
import sys

from taskyard.model.command.slurm_programs import COMMANDS, NODE_PROGRAM
from tests.access.site import serve_after
from tests.rig import until
from tests.slurm.lab import Lab


def test_the_commands_are_in_a_folder_of_their_own_and_start_no_server_for_a_mistake(rig):
    lab = Lab(rig)
    assert sorted(path.name for path in lab.folder.iterdir()) == sorted([".taskyard", NODE_PROGRAM, *COMMANDS])
    assert Lab(rig).folder == lab.folder
    assert "--array" in lab.run("sbatch", "--help").stdout
    for words, named in {
        ("sbatch", "--deadline=16:00", "--wrap=true"): "--deadline",
        ("sbatch", "-N2", "-a1-2", "--wrap=true"): "2 nodes",
        ("sbatch", "-d", "afterok:1?afterok:2", "--wrap=true"): "the ?",
        ("srun", "--mpi=pmix", "true"): "--mpi",
        ("squeue", "-o", "%i %?"): "'%?'",
        ("sacct", "-o", "Colour"): "'Colour'",
        ("scontrol", "reboot", "box"): "reboot",
    }.items():
        complaint = lab.run(*words, status=1).stderr
        assert complaint.startswith(f"{words[0]}: error: Taskyard does not support") and named in complaint
    assert "--name is empty" in lab.run("scancel", "--name=", status=1).stderr
    assert "Invalid job id ''" in lab.run("scancel", "--me", "", status=1).stderr
    assert rig.server_pid is None


def test_the_commands_run_from_a_python_whose_path_has_spaces(rig, tmp_path):
    (odd := tmp_path / "it's a venv").symlink_to(sys.prefix)
    command = [odd / "bin/python", "-m", "taskyard", "slurm-path"]
    folder = subprocess.check_output(command, env=rig.env, text=True).strip()
    assert "Taskyard" in subprocess.check_output([f"{folder}/sbatch", "-V"], env=rig.env, text=True)


def test_options_become_what_the_job_asks_for(lab):
    script = (
        "#!/bin/sh\n#SBATCH -A lab --mail-type=END --gres=gpu:h100:1 -x w --nice\n#SBATCH --signal=B:USR1@30\ntrue\n"
    )
    done = lab.run("sbatch", "-H", "-t", "10", "--exclude=", "-w", "box", input=script)
    assert (done.stdout, done.stderr) == ("Submitted batch job 1\n", "")
    view = lab.client.show(1)
    assert view.spec.notices[:2] == [
        "ignoring --account, for which Taskyard has no use",
        "ignoring --mail-type, since mail is not set up; see `taskyard notify mail --help`",
    ]
    assert (view.asks.gpus, view.asks.labels, view.asks.on, view.asks.priority) == (1, {"chip": "h100"}, ["w"], -100)
    assert (view.asks.time, view.spec.signal, view.spec.signal_to) == (600, "USR1@30s", "first")
    lab.run("scontrol", "update", "JobId=1", "TimeLimit=1:00:00")
    assert lab.lines("squeue", "-ho", "%l %b %r") == ["1:00:00 gres:gpu:1 JobHeldUser"]
    assert lab.run("scontrol", "write", "batch_script", 1, "-").stdout == script
    assert "Job 0 to start at 20" in lab.run("sbatch", "--test-only", "--wrap=true").stderr
    assert "no queue named" in lab.run("sbatch", "--test-only", "-pnone", "--wrap=true", status=1).stderr
    assert len(lab.client.jobs()) == 1


def test_notices_reach_a_terminal_and_show_but_no_program(lab, terminal):
    command = f"{lab.folder}/sbatch -A lab -c 99 --wrap true"
    ignored, misfit, *_, answer = terminal.run(command)
    assert "ignoring --account" in ignored and "can ever fit" in misfit and answer == "Submitted batch job 1"
    assert terminal.run(f"{command} 2>&1 | cat") == ["Submitted batch job 2"]
    notices = [line for line in lab.rig.cli("show", 2).stdout.splitlines() if line.startswith("  notice")]
    assert "ignoring --account" in notices[0] and "can ever fit" in notices[1]
    done = lab.run("squeue", "-hv", "--states=PD,CF,RF,RH,RQ,SE,RD,SI,SO", "-o%i")
    assert (done.stdout, done.stderr) == ("1\n2\n", "")


def test_steps_share_out_the_jobs_gpus_and_cpus(lab):
    script = """
    echo $SLURM_JOB_GPUS $SLURM_GPUS_ON_NODE $OMP_NUM_THREADS $(command -v srun)
    srun --gpus-per-task=1 sh -c 'echo $SLURM_PROCID $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS' | sort
    meet='touch $CUDA_VISIBLE_DEVICES; until [ -e 5 -a -e 7 ]; do sleep 0.05; done'
    srun -n1 --gres=gpu:1 sh -c "$meet" & srun -n1 --gres=gpu:1 sh -c "$meet" & wait
    srun -K sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 600; exit 3' 2> /dev/null; echo $?
    srun -n1 yes | head -1; echo ${PIPESTATUS[0]}
    srun -n1 --cpus-per-gpu=2 printenv OMP_NUM_THREADS
    srun -G 3 true
    """
    lines = lab.output_of(script, "-n2", "-c2", "-G2", "--export=NONE", state="failed")
    assert lines[:-1] == [f"5,7 2 4 {lab.folder}/srun", "0 5 2", "1 7 2", "143", "y", "141", "4"]
    assert "asks for 3 GPUs, and its job has 2" in lines[-1]
    assert len(lab.client.jobs()) == 1


def test_a_member_of_an_array_requeues_itself_by_its_own_id(lab):
    script = """#!/bin/sh
    echo $SLURM_ARRAY_TASK_ID.$SLURM_RESTART_COUNT >> ran
    [ $SLURM_ARRAY_TASK_ID.$SLURM_RESTART_COUNT = 2. ] || exit 0
    until [ "$(squeue -h -j 1_2 -o %t)" = R ]; do sleep 0.05; done  # the server hears of a start a little later
    scontrol requeue $SLURM_JOB_ID; sleep 600
    """
    assert lab.submit("-a", "1-2", input=script).wait() == "succeeded"
    assert sorted(lab.rig.lines("ran")) == ["1.", "2.", "2.1"]
    assert "JobId=100005001 ArrayJobId=1 ArrayTaskId=2" in (shown := lab.run("scontrol", "show", "job", "1_2").stdout)
    assert "Restarts=1" in shown and f"StdOut={lab.dir}/slurm-1_2.out" in shown
    assert lab.lines("sacct", "-nPo", "JobID,JobIDRaw") == ["1_1|100005000", "1_2|1"]


_ANSWER_AFTER_THE_END = """
import asyncio
from taskyard.server.api import job_control

async def late(loop, selection, outcome, answer=job_control.answer):
    while any(map(loop.is_unfinished, selection)):
        await asyncio.sleep(0.01)
    return await answer(loop, selection, outcome)

job_control.answer = late"""


def test_a_release_is_too_late_only_if_its_job_had_ended_before(rig):
    serve_after(rig, _ANSWER_AFTER_THE_END)
    rig.client.config(max_memory_percent=100)
    rig.add_worker("w", "--gpus", "none")
    lab = Lab(rig)
    job = lab.submit("-H", "--wrap", "true")
    assert (lab.run("scontrol", "release", job).stderr, job.state) == ("", "succeeded")
    assert "Job has already finished" in lab.run("scontrol", "release", job, status=1).stderr


def test_each_ending_has_slurms_name(lab):
    lab.client.config({"queues.brief.default_time": "0.2s"})
    hog = f"{sys.executable} -c 'import time; held = b\"x\" * 2**28; time.sleep(600)'"
    lab.submit("-p", "gone,brief", "--wrap", "sleep 600")
    lab.submit("--mem=50M", "--wrap", hog)
    lab.submit("-J", "a\n9 R", "-D", "/nowhere", "--wrap", "true")
    lab.submit("-d", "afterok:1", "--wrap", "true")
    lab.client.wait("1-4")
    assert lab.lines("sacct", "-nP", "--format=jobid,state,exit,jobname", "-S", "now-1hour") == [
        "1|TIMEOUT|0:15|wrap",
        "2|OUT_OF_MEMORY|0:9|wrap",
        "3|FAILED|127:0|a\\n9 R",
        "4|CANCELLED|0:0|wrap",
    ]
    assert [line.split() for line in lab.lines("squeue", "-htall", "-Si", "-O", "JobArrayID,StateCompact,Reason")] == [
        ["1", "TO", "TimeLimit"],
        ["2", "OOM", "NonZeroExitCode"],
        ["3", "F", "JobLaunchFailure"],
        ["4", "CA", "DependencyNeverSati"],
    ]
    assert lab.lines("squeue", "-htall", "-j2", "-o%r") == lab.lines("sacct", "-nPj2", "-oReason") == ["OutOfMemory"]
    assert "Comment=cannot enter the directory /nowhere" in lab.run("scontrol", "show", "job=3").stdout
    assert lab.lines("sacct", "-j", "2.batch,1.0", "-o", "JobID%-4,State") == [
        "JobI      State ",
        "---- ---------- ",
        "2    OUT_OF_ME+ ",
    ]
    assert lab.lines("sacct", "-n", "-S", "tomorrow") == lab.lines("squeue", "-h") == []
    assert "Invalid job id" in lab.run("squeue", "-j", 5, status=1).stderr


def test_a_huge_array_is_listed_and_cancelled_as_ranges(lab):
    job = lab.submit("-a", "1-9000000%2", "-J", "many", "--wrap", "exec sleep 600")
    other = lab.submit("-H", "--wrap", "true")
    lab.run("scancel", "1_[4-5]", "77")
    lab.until_listed(
        ["1_[3,6-9000000%2] PD JobArrayTaskLimit", "1_1 R None", "1_2 R None"], "-n", "many", "-o", "%i %t %r"
    )
    assert lab.lines("squeue", "-hr", "-j", "1_[2-6]", "-o", "%K", "-S", "K") == ["2", "3", "6"]
    assert lab.lines("sinfo", "-ho", "%P %t %C %G %N") == ["default* mix 2/2/0/4 gpu:2 box"]
    lab.run("scancel", "-t", "PD", "-n", "many")
    assert job.show(tasks=0).counts == {"running": 2, "cancelled": 8_999_998}
    lab.run("scancel", "-s", "KILL", "--me", "-w", "box")
    assert (job.wait(), other.state) == ("cancelled", "held")


def test_a_long_listing_comes_whole(lab):
    lab.rig.submit(["true"], array=range(0, 4400, 2)).wait()
    lab.rig.submit(["true"], hold=True)
    assert lab.lines("sacct", "-nPo", "JobID") == [*(f"1_{index}" for index in range(0, 4400, 2)), "2"]


def test_srun_spreads_over_nodes_and_takes_its_job_with_it(lab):
    lab.rig.add_worker("v", "--cpus", 2, "--gpus", "none", "--host", "other")
    report = "echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS $(scontrol show hostnames | sort)"
    assert sorted(lab.lines("srun", "-N2", "-n4", "sh", "-c", report)) == [
        f"{rank} {rank % 2} {rank // 2} 4 box other" for rank in range(4)
    ]
    command = [lab.folder / "srun", "sleep", "600"]
    with subprocess.Popen(command, env=lab.env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as srun:
        lab.until_listed(["R"], "-o", "%t")
        srun.send_signal(signal.SIGTERM)
    assert lab.client.job(2).wait() == "cancelled"


def test_srun_gives_a_shell_with_a_gpu(lab, terminal):
    terminal.begin(f"PS1=inner'> ' {lab.folder}/srun --gres=gpu:1 --pty bash --norc")
    terminal.read_until("inner> ")
    terminal.begin("srun sh -c 'test -t 0 && echo job $SLURM_JOB_ID has $CUDA_VISIBLE_DEVICES'; exit 4")
    terminal.read_until("job 1 has 5")
    terminal.finish()
    assert terminal.run("echo $?") == ["4"]


def test_others_jobs_are_listed_and_no_more(site):
    site.rig.add_worker("w", "--cpus", 2, "--gpus", "none", "--shared")
    alice, bob = Lab(site.user("alice")), Lab(site.user("bob"))
    job = alice.submit("-J", "hers", "--comment=secret", "--wrap", "squeue -h --me -o %u > mine; exec sleep 600")
    until(lambda: alice.rig.lines("mine") == ["alice"] and job.state == "running")
    bob.submit("-H", "--wrap", "true")
    assert bob.lines("squeue", "-ho", "%i %u %Z", "-Si") == ["1 alice (null)", f"2 bob {bob.dir}"]
    assert bob.lines("sacct", "-nPo", "JobID") == ["2"]
    assert bob.lines("squeue", "--notme", "-ho", "%i %k %a %o") == ["1 (null) (null) (null)"]
    assert "secret" not in bob.run("sacct", "-aPo", "all").stdout and "secret" in alice.run("squeue", "-o%k").stdout
    shown = bob.run("scontrol", "show", "job", 1).stdout
    assert "JobName=hers" in shown and str(alice.dir) not in shown
    assert "no script that you may read" in bob.run("scontrol", "write", "batch_script", 1, "-", status=1).stderr
    assert "belongs to alice" in bob.run("scontrol", "requeue", 1, status=1).stderr
    assert "belongs to alice" in bob.run("scancel", 1, 2, status=1).stderr
    bob.run("scancel", "-n", "hers")
    assert (job.state, bob.client.job(2).state) == ("running", "cancelled")
    assert bob.lines("sinfo", "-ho", "%P %D") == ["default* 1"]


def test_a_signal_for_pending_members_reaches_no_running_one(lab):
    job = lab.submit("-a", "1-2%1", "--wrap", "touch up; exec sleep 600")
    until((lab.dir / "up").exists)
    assert "no signal was sent" in lab.run("scancel", "--state=PENDING", "--full", "--signal=TERM", job).stderr
    assert job.show().counts == {"running": 1, "waiting": 1}


def test_a_labelled_step_ends_quietly_when_its_output_is_closed(lab):
    lines = lab.output_of("srun -l yes | head -1")
    assert lines == ["0: y", "srun: error: task 0: Exited with exit code 141"]


def test_a_labelled_step_fails_when_its_output_cannot_be_written(lab):
    lines = lab.output_of("srun -l echo lost > /dev/full; echo status $?")
    assert lines == ["srun: error: cannot write a task's output: No space left on device", "status 1"]


def test_an_exclusive_job_gets_its_memory_for_each_cpu(lab):
    command = [lab.folder / "sbatch", "--parsable", "--hold", "--exclusive", "--mem-per-cpu=10M", "--wrap=true"]
    job = subprocess.run(command, env=lab.env, capture_output=True, text=True, check=True).stdout.strip()
    spec = lab.client.show(job).spec
    lab.client.cancel(job)
    assert spec.cpus > 1
    assert spec.mem == f"{10 * round(spec.cpus)}M"


def test_a_repeated_table_widens_for_a_new_name(lab):
    command = [lab.folder / "sinfo", "-h", "-i1", "-o", "%#R"]
    with subprocess.Popen(command, env=lab.env, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().strip() == "default"
            lab.client.config({"queues.a-rather-long-name.weight": 1})
            assert next(line for line in process.stdout if line.startswith("a-")).strip() == "a-rather-long-name"
        finally:
            process.kill()
