import gzip
import os
import shutil
from pathlib import Path

import pytest

from taskyard.model.configuration.pool_settings import Pool
from taskyard.pools import slurm as slurm_provider
from taskyard.pools.onsite import seconds_left
from taskyard.pools.provider import EngineRefusal
from taskyard.pools.slurm import Slurm
from tests.engines import guides, scenes
from tests.engines.scenes import clear, launch, new_site, seen, slowly
from tests.engines.slurm import running_slurm
from tests.rig import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _cluster():
    with running_slurm(more="PartitionName=short Nodes=ALL MaxTime=10 Hidden=YES\nKillWait=2") as slurm:
        yield slurm


@pytest.fixture
def slurm(_cluster, monkeypatch, tmp_path):
    (tmp_path / "node").mkdir()
    for name, value in (_cluster.env | {"TMPDIR": str(tmp_path / "node")}).items():
        monkeypatch.setenv(name, value)
    yield _cluster
    _cluster.run("scancel", "--me")
    slowly(lambda: not unfinished(_cluster), "Slurm to be idle")


def unfinished(slurm, fields="%i"):
    return slurm.run("squeue", "--all", "--noheader", f"--format={fields}").stdout.splitlines()


def test_a_pool_grows_heals_outlasts_its_server_and_shrinks(slurm, rig, tmp_path):
    scenes.configure(rig, slurm, provider="slurm")
    scenes.whole_lifetime(rig, lambda: len(unfinished(slurm)))
    assert not list((tmp_path / "node").iterdir())


@pytest.mark.timeout(400)
def test_the_guide_takes_files_through_allocations_that_expire(slurm, rig, tmp_path):
    """With 200 files for 50,000, and one allocation at a time of a minute, which is the shortest that Slurm gives."""
    smaller = {"max = 20": "max = 1", "cpus = 16": "cpus = 2", 'time = "1h"': 'time = "1m"'}
    make_pool, submit, fix, remove_pool = guides.fitted("slurm-files", "sh", smaller)
    (rig.dir / "data").mkdir()
    files = [rig.dir / "data" / f"file {number}.txt" for number in range(200)]
    for path in files[1:]:
        path.write_text(path.name)
    files[0].symlink_to("missing")
    # The first allocation expires in the middle of two files. Few others may be left, since those go first, and
    # the next allocation takes these two only in its first 5 seconds.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "gzip").write_text(
        '#!/bin/sh\ncase $TASKYARD_INDEX.$TASKYARD_ATTEMPT in 19[67].1) echo half > "$3.gz"; exec sleep 999;; esac\n'
        f'exec {shutil.which("gzip")} "$@"\n'
    )
    (tmp_path / "bin" / "gzip").chmod(0o755)
    rig.env |= slurm.env | {"PATH": f"{tmp_path}/bin:{rig.env['PATH']}"}

    guides.run(rig, make_pool)
    printed = guides.run(rig, submit)
    assert "file 0.txt: No such file" in printed + rig.cli("logs", "last", "--failed", "--stderr").stdout
    tasks = rig.client.show(1).tasks
    assert [task.item for task in tasks if task.state != "succeeded"] == ["data/file 0.txt"]
    cut_short = [task.attempts for task in tasks if len(task.attempts) > 1]
    assert [[each.worker for each in attempts] for attempts in cut_short] == [["hpc-1", "hpc-2"]] * 2
    assert {attempts[0].detail for attempts in cut_short} == {"its worker reached the end of its life"}

    files[0].unlink()
    files[0].write_text(files[0].name)
    guides.run(rig, fix)
    assert all(gzip.decompress(path.with_suffix(".txt.gz").read_bytes()) == path.name.encode() for path in files)
    guides.run(rig, remove_pool)
    slowly(lambda: not unfinished(slurm), "the allocation to end")


def test_a_wrong_partition_shows_in_slurms_words_until_it_is_mended(slurm, rig):
    scenes.configure(rig, slurm, provider="slurm", partition="gpus")
    job = rig.submit(["true"])
    scenes.shows(rig, job, "invalid partition specified: gpus")
    rig.client.config({"pools.p.partition": "short", "pools.p.time": "1h"})
    scenes.shows(rig, job, "PartitionTimeLimit")


def test_a_task_that_scancel_cuts_short_runs_again(slurm, rig):
    scenes.configure(rig, slurm, provider="slurm")
    job, pids = scenes.stubborn_task(rig)
    slurm.run("scancel", *unfinished(slurm))
    scenes.runs_again(rig, pids)
    scenes.finish(rig, job)


def test_the_scheduler_knows_the_end_that_slurm_has_set(slurm, rig):
    """The pool names no time, so only the allocation can have told."""
    scenes.configure(rig, slurm, provider="slurm", partition="short", min=1, max=1)
    long, short = rig.submit(["true"], time="11m"), rig.submit(["true"], time="8m")
    rig.wait_for(short, "succeeded")
    assert long.state == "waiting"


def test_a_worker_is_asked_for_once_with_its_size(slurm, tmp_path):
    pool = Pool(time=90, account="lab", sbatch_args=("--hold", "--comment", scenes.AWKWARD, "--job-name=mine"))
    site = new_site(tmp_path)
    for _ in range(2):
        Slurm(site, pool).start(launch("w", cpus=1500, mem_bytes=2**30 + 1))
    assert unfinished(slurm, "%c %m %l %a %k") == [f"2 1025M 2:00 lab {scenes.AWKWARD}"]
    assert "Requeue=0" in slurm.run("scontrol", "show", "job", *unfinished(slurm)).stdout
    seen(Slurm(site, pool), "w", "pending", "JobHeldUser")
    assert Slurm(new_site(tmp_path / "other"), pool).workers() == []
    clear(Slurm(site, pool))
    assert not unfinished(slurm)
    assert not os.listdir(site.folder)


def test_a_worker_that_cannot_start_says_why(slurm, tmp_path):
    scenes.a_worker_that_cannot_start_says_why(Slurm(new_site(tmp_path / "100%j sure"), Pool()))


def wrap(tmp_path, monkeypatch, name, script):
    """Put a script before Slurm's command of this name, which it finds as $real."""
    (folder := tmp_path / "wrappers").mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\nreal={shutil.which(name)}\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_a_job_is_cancelled_by_its_id_as_every_version_of_slurm_allows(slurm, tmp_path, monkeypatch):
    wrap(tmp_path, monkeypatch, "scancel", 'case "$*" in *--me*) exit 1; esac; exec $real "$@"')
    provider = Slurm(new_site(tmp_path), Pool(sbatch_args=("--hold",)))
    provider.start(launch("w"))
    clear(provider)
    assert not unfinished(slurm)


def test_a_controller_that_is_too_busy_to_tell_the_time_left_costs_no_allocation(slurm, rig, tmp_path, monkeypatch):
    wrap(tmp_path, monkeypatch, "squeue", 'case "$*" in *%L*) exit 1; esac; exec $real "$@"')
    rig.env["PATH"] = f"{tmp_path / 'wrappers'}:{rig.env['PATH']}"
    scenes.configure(rig, slurm, provider="slurm", time="5m")
    job = rig.submit(["true"])
    until(lambda: job.state == "succeeded" or rig.client.pools()[0].last_error, "the job")
    assert (job.state, rig.client.pools()[0].last_error) == ("succeeded", None)


def test_sbatch_gets_the_time_that_it_takes_to_give_up_and_its_reason_is_shown(slurm, tmp_path, monkeypatch):
    wrap(tmp_path, monkeypatch, "sbatch", "echo 'sbatch: error: Slurm job queue full' >&2; exec sleep 100")
    assert getattr(slurm_provider, "_SBATCH_PATIENCE_SECONDS", 0) > 120
    monkeypatch.setattr(slurm_provider, "_SBATCH_PATIENCE_SECONDS", 1)
    with pytest.raises(EngineRefusal, match=r"did not answer.* queue full"):
        Slurm(new_site(tmp_path), Pool()).start(launch("w"))


@pytest.mark.parametrize(
    ("theirs", "gres"),
    [
        ((), ["--gres=gpu:2"]),
        (("--gpus-per-node=a100:2",), []),
        (("--gpus", "2"), []),
        (("-G2",), []),
        (("--gpu-bind=closest",), ["--gres=gpu:2"]),
        (("--gres", "gpu:a100:2"), ["--gres"]),
        (("--gres=scratch:5",), ["--gres=scratch:5,gpu:2"]),
    ],
)
def test_gpus_are_asked_for_in_one_way_only(slurm, tmp_path, monkeypatch, theirs, gres):
    wrap(tmp_path, monkeypatch, "sbatch", f'echo "$@" > {tmp_path}/seen')
    Slurm(new_site(tmp_path), Pool(sbatch_args=theirs)).start(launch("w", gpus=2))
    assert [word for word in (tmp_path / "seen").read_text().split() if word.startswith("--gres")][-1:] == gres


def test_a_job_whose_node_failed_is_lost_and_a_forgotten_one_has_ended_if_its_log_says_so(slurm, tmp_path, monkeypatch):
    site = new_site(tmp_path)
    provider = Slurm(site, Pool())
    provider.start(launch("left", arguments=("--mem=wrong",)))
    seen(provider, "left", "ended")
    Path(site.folder, "cut-off.log").touch()
    Path(site.folder, "unknown.log").touch()
    wrap(tmp_path, monkeypatch, "squeue", f"echo '{site.prefix}cut-off|7|NODE_FAIL|NodeDown'")
    states = {each.name: each.state for each in provider.workers()}
    assert states == {"left": "ended", "cut-off": "lost", "unknown": "lost"}


def test_the_servers_own_variables_hide_no_worker(slurm, tmp_path, monkeypatch):
    for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION"):
        monkeypatch.setenv(name, "short")
    provider = Slurm(new_site(tmp_path), Pool(sbatch_args=("--hold",)))
    provider.start(launch("w"))
    assert [worker.state for worker in provider.workers()] == ["pending"]
    clear(provider)


def test_taskyards_own_sbatch_is_passed_over_and_the_secret_goes_on_stdin(slurm, tmp_path, monkeypatch):
    folders = ours, linked, spied = [tmp_path / name for name in ("ours", "linked", "spied")]
    for folder in folders:
        folder.mkdir()
    (ours / ".taskyard").touch()
    (ours / "sbatch").write_text("#!/bin/sh\nexit 1\n")
    (linked / "sbatch").symlink_to(ours / "sbatch")
    (spied / "sbatch").write_text(f'#!/bin/sh\n(echo "$@"; env) > {spied}/seen\nexec {shutil.which("sbatch")} "$@"\n')
    for folder in (ours, spied):
        (folder / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", ":".join(map(str, [*folders, os.environ["PATH"]])))
    Slurm(new_site(tmp_path), Pool(sbatch_args=("--hold",))).start(launch("w"))
    assert "--hold" in (spied / "seen").read_text()
    assert scenes.NOWHERE not in (spied / "seen").read_text()
    assert scenes.NOWHERE in slurm.run("scontrol", "write", "batch_script", *unfinished(slurm), "-").stdout


@pytest.mark.parametrize(
    ("pool", "gpus", "words"),
    [
        (Pool(), 1, "Invalid generic resource"),
        (Pool(sbatch_args=("--nonsense",)), 0, "unrecognized option"),
        (Pool(sbatch_args=("--array=1-9",)), 0, "cannot use --array=1-9"),
        (Pool(sbatch_args=("-M", "other")), 0, "cannot use -M"),
        (Pool(time=3600, sbatch_args=("--time-min=5",)), 0, "cannot use --time-min=5.* set the pool's time"),
    ],
)
def test_a_refusal_leaves_nothing(slurm, tmp_path, pool, gpus, words):
    provider = Slurm(new_site(tmp_path), pool)
    with pytest.raises(EngineRefusal, match=words):
        provider.start(launch("w", gpus=gpus))
    assert provider.workers() == []


def test_a_listing_that_fails_is_not_an_empty_one(slurm, tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").write_text((slurm.dir / "slurm.conf").read_text() + "SlurmctldPort=9\nMessageTimeout=1\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    with pytest.raises(EngineRefusal, match="Unable to contact slurm controller"):
        Slurm(new_site(tmp_path), Pool()).workers()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0:59", 59), ("10:00\n", 600), ("1:02:03", 3723), ("2-00:00:01", 172801), ("UNLIMITED", None), ("NOT_SET", None)],
)
def test_the_time_left_is_read_in_each_of_squeues_forms(text, seconds):
    assert seconds_left(text) == seconds
