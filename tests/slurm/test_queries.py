"""The fields and queries that the comparison with Slurm cannot show. The commands run in this process."""

import sys
import time
from datetime import date, datetime, timedelta
from importlib import import_module

import pytest

from taskyard.model.errors import BadInput, NotFound
from taskyard.model.resources import has_labels
from taskyard.slurm import constraints, rows
from taskyard.slurm.begin_time import unix_time
from taskyard.slurm.fields import of_sacct, of_sinfo, of_squeue
from tests.rig import until

WORKERS = {"a": {"chip": "a100"}, "h": {"chip": "h100", "disk": "ssd"}, "t": {"chip": "t4", "disk": "hdd"}, "n": {}}
OFFERED = [label for labels in WORKERS.values() for label in labels.items()]
# Uses 60M and a third of a second of CPU time, and then waits for the file `go`.
WORK = f"""{sys.executable} -c 'import os, time
held = b"x" * (60 << 20)
while time.process_time() < 0.34: pass
while not os.path.exists("go"): time.sleep(0.05)'"""


@pytest.fixture
def ask(lab, capsys, monkeypatch):
    """Runs one of the commands, and returns the lines that it prints."""
    monkeypatch.setenv("TASKYARD_HOME", lab.env["TASKYARD_HOME"])

    def run(command, *words):
        capsys.readouterr()
        assert getattr(import_module(f"taskyard.slurm.commands.{command}"), command)(list(map(str, words))) == 0
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize(
    ("text", "suitable"),
    [
        ("a100|h100", "ah"),
        ("[a100|hdd]", "at"),
        ("chip", "aht"),
        ("disk&(a100|t4)", "t"),
        ("(h100&ssd)|(t4&hdd)", "ht"),
        ("a100|h100&ssd", "h"),
        ("v100|h100*1", "h"),
        ("chip=t4|disk=ssd,chip", "ht"),
        ("", "ahtn"),
    ],
)
def test_a_constraint_becomes_labels(text, suitable):
    wanted = constraints.labels_for(text, OFFERED, 1).items()
    assert "".join(name for name, labels in WORKERS.items() if has_labels(labels, wanted)) == suitable


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        *((each, "not well formed") for each in ("a100|", "(a100", "a100)", "()", "&ssd", "(", "a100(ssd)")),
        ("v100|p100", "'v100' or 'p100'"),
        ("a100&h100", "only one value"),
        ("a100*1", "does not support"),
        ("[a100|h100]", "does not support"),
        ("&".join(f"(a{n}=1|b{n}=1)" for n in range(40)), "past the limit"),
    ],
)
def test_a_constraint_that_two_nodes_cannot_take_is_refused(text, complaint):
    with pytest.raises(BadInput, match=complaint):
        constraints.labels_for(text, OFFERED, 2)


def test_times_are_read_as_sacct_reads_them():
    today = date.today()
    for text, expected in {
        "teatime": f"{today}T16:00",
        "4:30pm": f"{today}T16:30",
        "yesterday": f"{today - timedelta(days=1)}",
        "2026-1-5T9:30": "2026-01-05T09:30",
        "01.02.26-10:00:05": "2026-01-02T10:00:05",
        "1/2": f"{today.year}-01-02",
        "010226": "2026-01-02",
    }.items():
        assert unix_time(text, "starttime") == datetime.fromisoformat(expected).timestamp(), text
    for text in ("", "13/01", "now-1year", "25:00"):
        with pytest.raises(BadInput, match="--starttime"):
            unix_time(text, "starttime")


def test_the_use_of_a_job_while_it_runs_and_afterwards(lab, ask):
    lab.rig.add_worker("v", "--cpus", 2, "--mem", "1G", "--gpus", "none", "--host", "other")
    job = lab.submit("-N2", "--mem=200M", "--wrap", f"srun {WORK}")

    def megabytes(text):
        return int(text[:-1] or 0) / {"K": 1024, "M": 1, "": 1}[text[-1:]]

    def measured():
        lines = [line.split("|") for line in ask("sstat", "-nP", "-j", job, "-o", "JobID,AveRSS,MaxRSS,NTasks")]
        return lines and megabytes(lines[0][1]) > 60 and lines[0]

    step, mean, most, nodes = until(measured, "a measurement")
    assert (step, nodes) == ("1.batch", "2") and megabytes(mean) <= megabytes(most) < 200
    assert "figures so far" in ask("seff", job)[-1]
    assert ask("sinfo", "-ho", "%D %c %m") == ["2 2+ 1024+"]
    assert ask("sinfo", "-eho", "%c %m", "-Sc") == ["2 1024", "4 16384"]
    (lab.dir / "go").touch()
    assert job.wait() == "succeeded"

    attempts = [task.attempts[-1] for task in job.show().tasks]
    peaks = [attempt.peak_memory for attempt in attempts]
    (line,) = ask("sacct", "-nP", "-o", "AveRSS,MaxRSS,MaxRSSTask,TotalCPU,ReqMem,TRESUsageInTot,AveVMSize")
    mean, most, rank, cpu, asked, total, nothing = line.split("|")
    assert [megabytes(mean), megabytes(most)] == pytest.approx([sum(peaks) / 2**21, max(peaks) / 2**20], abs=0.01)
    assert float(cpu.removeprefix("00:")) == pytest.approx(sum(each.cpu_seconds for each in attempts), abs=0.01)
    assert (rank, asked, nothing) == (str(peaks.index(max(peaks))), "400M", "")
    assert total.endswith(f",mem={sum(peaks) // 1024}K")
    report = dict(line.split(": ") for line in ask("seff", job))
    assert (report["State"], report["Nodes"]) == ("COMPLETED (exit code 0)", "2")
    assert report["Memory Efficiency"] == f"{100 * sum(peaks) / (400 << 20):.2f}% of 400.00 MB"
    assert 0 < float(report["CPU Efficiency"].partition("%")[0]) <= 110
    assert ask("sstat", "-n", "-j", job) == []
    with pytest.raises(NotFound, match="not found"):
        ask("seff", 99)


def test_accounting_filters_and_what_squeue_forgets(lab, ask, monkeypatch):
    again = '[ -n "$SLURM_RESTART_COUNT" ] || { until scontrol requeue $SLURM_JOB_ID; do sleep 0.1; done; sleep 600; }'
    first = lab.submit("-A", "Lab", "-q", "low", "--wckey=k", "-c2", "-t10", "-C", "h100|t4", "--wrap", again)
    lab.submit("-d", f"afterok:{first}", "--comment=a b", "--wrap", "exit 2").wait()
    lab.submit("-H", "-a", "1-3", "--wrap", "true")
    lab.submit("--begin=2040-03-01", "--wrap", "true")

    def ids(*words):
        return " ".join(ask("sacct", "-nPo", "JobID", *words))

    for words in ("-A lab,x", "-q low", "-W k", "-I 2-4", "-k 10", "-k 5 -K 20", "-C h100", "-s CD"):
        assert ids(*words.split()) == "1", words
    assert (ids("-x1"), ids("-i2"), ids("-R", "JobHeldUser", "--array")) == ("", "", "3_1 3_2 3_3")
    assert (ids("-sR"), ids("-sR", "-Snow-1hour"), ids("-sF", "-Snow-1hour", "-Enow-30min")) == ("", "1 2", "")
    assert ask("sacct", "-DnPj1", "-o", "State,Restarts,NodeList") == ["REQUEUED|0|box", "COMPLETED|1|box"]
    end, _ = ask("sacct", "-nPj1,2", "-o", "End")
    first, *others = ask("sacct", "-nPj2,3,4", "-o", "Eligible,Comment")
    assert others == ["Unknown|", "2040-03-01T00:00:00|"]
    (start,) = ask("sacct", "-nPXj2", "-o", "Start")
    assert f"{end}|a b" <= first <= f"{start}|a b"  # the server hears of an end a moment later
    assert ask("sacct", "-Bnj2")[-1] == "exit 2" and f"HOME={lab.env['HOME']}" in ask("sacct", "--env-vars", "-j2")
    assert ask("squeue", "--only-job-state", "-h", "-t", "all", "-j", "2", "-o", "%i %t") == ["2 F"]
    assert ask("squeue", "--start", "-ho", "%i %S") == ["4 2040-03-01T00:00:00", "3_[1-3] N/A"]
    ask("scontrol", "update", "JobId=4", "Features=h100|disk=ssd", "TimeLimit=UNLIMITED")
    assert ask("squeue", "-hj4", "-o", "%f %l") == ["chip=h100|disk=ssd 365-00:00:00"]

    # Every field has a value for every kind of row, also for a job that was not submitted with sbatch.
    lab.rig.submit(["true"], each=["a", "b"]).wait()
    every = ",".join(f"{field.names[-1]}:0|" for field in of_squeue.FIELDS if field.names != ["r"])
    assert len(ask("squeue", "-htall", "-O", every)) == len(ask("sacct", "-nTo", "all", "-Enow")) == 6
    assert len(ask("sacct", "-Po", "all")[0].split("|")) == len(of_sacct.SACCT_FIELDS)
    assert ask("sinfo", "-hO", ",".join(field.names[-1] for field in of_sinfo.FIELDS))

    assert ask("squeue", "-hj2") == []
    monkeypatch.setattr(rows, "MIN_JOB_AGE_SECONDS", time.time() - lab.client.show(2).ended_at - 0.001)
    for words in (("squeue", "-j2"), ("squeue", "-j2", "-tall"), ("scontrol", "show", "job", 2)):
        with pytest.raises((BadInput, NotFound), match="Invalid job id specified"):
            ask(*words)
    assert ids("-j2") == "2"


def test_pending_jobs_have_the_forecast_as_their_start(lab, ask):
    running = lab.submit("-c4", "-t60", "--wrap", "sleep 600")
    lab.rig.wait_for(running, "running")
    lab.submit("-c4", "-t30", "--wrap", "true")
    lab.submit("-c4", "-t10", "--wrap", "true")
    started_at = running.show().started_at

    def minutes(*texts):
        return [round((datetime.fromisoformat(text).timestamp() - started_at) / 60) for text in texts]

    def forecast():
        texts = " ".join(ask("squeue", "--start", "-ho", "%S %e")).split()
        return "N/A" not in texts and texts

    assert minutes(*until(forecast, "the forecast")) == [60, 90, 90, 100]
    shown = dict(word.partition("=")[::2] for word in ask("scontrol", "-o", "show", "job", 3)[0].split())
    tested = lab.run("sbatch", "--test-only", "-c4", "-t5", "--wrap", "true").stderr.split()
    assert minutes(shown["StartTime"], tested[tested.index("at") + 1]) == [90, 100]
