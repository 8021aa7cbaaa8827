"""docs/guides/ssh-machines.md, with a real sshd on two machines that have neither Taskyard nor our files."""

import re
from contextlib import closing

import pytest

import taskyard
from tests.rig import until
from tests.ssh.lab import Lab
from tests.transcripts import Session, Shell
from tests.wheels import make_project

TRAIN = """\
import pathlib, socket, sys
import tiny

def train(seed):
    pathlib.Path("results").mkdir(exist_ok=True)
    pathlib.Path(f"results/{seed}.txt").write_text(socket.gethostname())
    return f"seed {seed} used tiny {tiny.VERSION}"

if __name__ == "__main__":
    print(train(sys.argv[1]))
"""
SWEEP = """\
import taskyard

def run(seed):
    from train import train  # here, since only the machines have its packages
    return train(seed)

with taskyard.Executor() as pool:
    print(*pool.map(run, range(5, 9)), sep="\\n")
"""
LARGE = "import taskyard; print(len(taskyard.Executor(on='gpu2').submit(bytes.upper, b'x' * 30_000_000).result()))"


@pytest.mark.slow
def test_a_sweep_and_a_map_run_on_two_bare_machines_and_their_files_come_back(tmp_path):
    (project := tmp_path / "lab").mkdir()
    make_project(project)
    (project / "train.py").write_text(TRAIN)
    (project / "sweep.py").write_text(SWEEP)
    with closing(Lab("gpu1", "gpu2")) as lab:
        for remote in lab.remotes:  # as on a machine whose systemd lets the account keep a unit
            remote.allow_units()
        results = lab.laptop.path(lab.give(project, "lab")) / "results"
        commit = "git -c user.name=alice -c user.email=alice@laptop commit -qm Begin"
        lab.alice.run("sh", "-ec", f"cd lab; git init -q; git add .; {commit}")
        session, shell = Session("docs/guides/ssh-machines.md"), Shell.of(lab.alice)
        *steps, removal = session.steps
        for step in steps:
            step.shown = step.shown and re.sub(r"\b\d+\.\d+\.\d+\b", taskyard.__version__, step.shown)
            session.perform(step, shell)
        hosts = [(results / f"{seed}.txt").read_text() for seed in range(1, 9)]
        assert set(hosts[:4]) == {"gpu1", "gpu2"} >= set(hosts[4:])
        assert shell.run(f'python -c "{LARGE}"') == (0, "30000000\n")
        for remote in lab.remotes:
            assert len(list(remote.alice.dir.glob(".taskyard/*/state/cache/environments/*.ready"))) == 1
        session.perform(removal, shell)
        for remote in lab.remotes:
            assert not (remote.alice.dir / ".taskyard").exists()
            until(lambda remote=remote: not remote.alices_processes())
        session.save()
