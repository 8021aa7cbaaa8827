"""The same scripts and command lines, on a real Slurm and on Taskyard."""

import difflib
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.engines.slurm import running_slurm
from tests.slurm.cases import ALIKE, ON_IDLE_NODES, UNLIKE
from tests.slurm.lab import Lab

PAGE = Path(__file__).parents[2] / "docs/reference/slurm.md"
HOST = socket.gethostname().partition(".")[0]
FIRST_ID = 301  # on both, so that an id is told from any other number
CPUS = 48
GPU_NODES = {"east": {"chip": "a100"}, "west": {"chip": "h100", "disk": "ssd"}}  # with their labels
PROGRAMS = {
    "vars": "env | grep ^SLURM | sort",
    "timeless": "sed -E 's/[0-9]{4}-[0-9-]{5}T[0-9:]{8}/<time>/g'",
    "await": 'until [ -e "$1" ]; do sleep 0.1; done',
    "running": 'until squeue -h -j "$1" -t R | grep -q .; do sleep 0.1; done',
}
# Slurm's srun says this if its controller has yet to hear that the step before has ended.
STEP_DELAY = re.compile(r"^srun: (Job \d+ step creation .*disabled, retrying|Step created for ).*\n", re.MULTILINE)
# Not set by Taskyard, or not to be compared. Each is a prefix, and the docs must name it.
UNCOMPARED = (
    *("SLURM_CONF", "SLURM_CLUSTER_NAME", "SLURM_TASK_PID", "SLURM_WORKING_CLUSTER", "SLURM_TOPOLOGY_"),
    *("SLURM_NODE_ALIASES", "SLURM_PRIO_PROCESS", "SLURM_UMASK", "SLURM_DISTRIBUTION", "SLURM_THREADS_PER_CORE"),
    *("SLURM_SRUN_COMM_", "SLURM_LAUNCH_NODE_IPADDR", "SLURM_STEP_LAUNCHER_PORT", "SLURM_JOB_CPUS_PER_NODE_PACK_"),
    "SLURM_JOB_QOS",
)


class Side:
    def __init__(self, folder, env):
        self.dir, self.env = folder, env

    def shell(self, line, cwd=None):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 400}
        return subprocess.run(["bash", "-c", line], cwd=cwd or self.dir, env=self.env, **options)

    def start(self, number, case):
        script, line = case if isinstance(case, tuple) else (None, case)
        (folder := self.dir / f"case-{number}").mkdir(parents=True)
        if script is not None:
            (folder / "job.sh").write_bytes(script.encode())
        return self.shell(line, folder)

    def run_all(self):
        """Run the cases side by side. Return their answers, their outcomes, and the answers on idle nodes."""
        with ThreadPoolExecutor(12) as threads:
            answers = list(threads.map(self.start, range(len(ALIKE)), ALIKE.values()))
        return answers, self.outcomes(answers), [self.shell(line) for line in ON_IDLE_NODES]

    def outcomes(self, answers):
        assert self.shell("while squeue -h | grep -q .; do sleep 0.5; done").returncode == 0
        fields = ",".join(
            f"{name}:0|" for name in ("WorkDir", "ArrayJobID", "ArrayTaskID", "JobID", "State", "exit_code")
        )
        jobs = [line.split("|") for line in self.shell(f"squeue -h -r -t all -O '{fields}'").stdout.splitlines()]
        jobs = [job for job in jobs if job[0].startswith(str(self.dir))]
        return [self._outcome(self.dir / f"case-{number}", answer, jobs) for number, answer in enumerate(answers)]

    def _outcome(self, folder, answer, every_job):
        jobs = [job[1:6] for job in every_job if Path(job[0]).is_relative_to(folder)]
        wholes = sorted({int(whole) for whole, *_ in jobs})
        names = {int(id): f"<job {wholes.index(int(whole))}>" for whole, _, own, *_ in jobs for id in (whole, own)}

        def neutral(text):
            text = text.replace(str(folder), "<folder>").replace("PARTITION=default", "PARTITION=p")
            text = re.sub("|".join(GPU_NODES), "<node>", STEP_DELAY.sub("", text))
            text = "".join(line for line in text.splitlines(keepends=True) if not line.startswith(UNCOMPARED))
            return re.sub(r"[1-9][0-9]*", lambda number: names.get(int(number[0]), number[0]), text)

        files = [path for path in folder.rglob("*") if path.is_file()]
        return {
            "status": answer.returncode if jobs else "refused" if answer.returncode else "no job",
            "printed": neutral(answer.stdout),
            "files": sorted((neutral(str(path.relative_to(folder))), neutral(path.read_text())) for path in files),
            "ends": sorted((names[int(whole)], index, state, code) for whole, index, _, state, code in jobs),
        }


def contrast(slurms, ours):
    lines = (str(each).splitlines() for each in (slurms, ours))
    return "\n".join(difflib.unified_diff(*lines, "Slurm", "Taskyard", lineterm=""))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_taskyard_agrees_with_slurm(rig, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name, line in PROGRAMS.items():
        (programs / name).write_text(f"#!/bin/sh\n{line}\n")
        (programs / name).chmod(0o755)
    settings = f"FirstJobId={FIRST_ID}\nMinJobAge=3600\nPartitionName=long Nodes={HOST} State=UP"
    settings += "\nNodeName=DEFAULT TmpDisk=100\nJobAcctGatherType=jobacct_gather/linux"
    settings += f"\nJobCompType=jobcomp/filetxt\nJobCompLoc={tmp_path}/finished"
    with running_slurm(cpus=CPUS, more=settings, gpu_nodes=GPU_NODES) as slurm:
        for node, its_labels in GPU_NODES.items():
            features = ",".join(its_labels.values())
            slurm.run("scontrol", "update", f"NodeName={node}", f"AvailableFeatures={features}")
        slurm.run("scontrol", "update", f"NodeName={HOST}", "AvailableFeatures=t4")
        kinds = {"default": "cpu", "long": "cpu", "gpu": "gpu"}
        labels = {f"queues.{queue}.labels": f"kind={kind}" for queue, kind in kinds.items()}
        rig.start(worker=False, max_memory_percent=100, **labels)
        for host, kind, gpus in [(HOST, "cpu", "none"), *((name, "gpu", "0,1") for name in GPU_NODES)]:
            size = "--cpus", CPUS, "--mem", "64G", "--gpus", gpus
            its_labels = {"kind": kind} | GPU_NODES.get(host, {"chip": "t4"})
            rig.add_worker(host, *size, "--host", host, *(f"--label={key}={it}" for key, it in its_labels.items()))
        for _ in range(FIRST_ID - 1):
            rig.submit(["true"], hold=True)
        rig.client.cancel("all")
        lab, path = Lab(rig), f"{programs}:/usr/bin:/bin"
        ours = Side(tmp_path / "ours", {"PATH": f"{lab.folder}:{path}", "TASKYARD_HOME": rig.home.path})
        (tmp_path / "sacct-fields").write_text(",".join(slurm.run("sacct", "-c", "--helpformat").stdout.split()))
        theirs = Side(tmp_path / "theirs", {"PATH": path} | slurm.env)
        assert ["Taskyard" in side.shell("sbatch -V", tmp_path).stdout for side in (theirs, ours)] == [False, True]

        with ThreadPoolExecutor(2) as threads:
            (answers, found, our_idle), (_, wanted, their_idle) = threads.map(Side.run_all, (ours, theirs))
        accepted = {
            words: tuple(side.start(f"unlike-{number}", case).returncode == 0 for side in (theirs, ours))
            for number, (words, (case, *_)) in enumerate(UNLIKE.items())
        }
        rig.close()

    differences = [
        f"{name}, {aspect}:\n{contrast(expected[aspect], outcome[aspect])}\n  {answer.stderr}"
        for name, outcome, expected, answer in zip(ALIKE, found, wanted, answers, strict=True)
        for aspect in expected
        if outcome[aspect] != expected[aspect]
    ]
    differences += [
        f"{line}:\n{contrast(expected.stdout, answer.stdout)}\n  {answer.returncode} {answer.stderr}"
        for line, answer, expected in zip(ON_IDLE_NODES, our_idle, their_idle, strict=True)
        if (answer.stdout, answer.returncode) != (expected.stdout, expected.returncode)
    ]
    assert all(each.stdout or each.returncode for each in their_idle)
    assert not differences, "\n".join(differences)
    assert accepted == {words: (slurm, taskyard) for words, (_, slurm, taskyard) in UNLIKE.items()}
    # Agreement would mean little if both had refused everything, or run nothing.
    refused = [name for name, outcome in zip(ALIKE, wanted, strict=True) if outcome["status"] == "refused"]
    assert refused == list(ALIKE)[list(ALIKE).index("no #!") :]
    assert {end[2] for outcome in wanted for end in outcome["ends"]} == {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}
    assert sum("SLURM_JOB_ID=<job" in text for outcome in wanted for _, text in outcome["files"]) > 30


def test_the_docs_list_each_deliberate_difference():
    listed = PAGE.read_text("utf-8").partition("## Differences from Slurm")[2]
    assert [words for words in (*UNLIKE, *UNCOMPARED) if words not in listed] == []
