"""`taskyard doctor`, with stand-ins for systemd."""

import json
import sys
from importlib.metadata import PathDistribution, distribution

import pytest
from msgspec.structs import replace

from taskyard.cli.doctor import cluster, this_machine
from taskyard.client.daemon import systemd
from taskyard.system import installation
from tests.rig import kill, until
from tests.worker.host.conftest import library_folder  # noqa: F401 - a fixture
from tests.worker.host.fake_driver import Driver


def provide(folder, **answers):
    """Write programs that only print these answers."""
    for name, answer in answers.items():
        (folder / name).write_text(f"#!/bin/sh\necho '{answer}'\n")
        (folder / name).chmod(0o755)


def findings(rig, status):
    """The findings, as lines of text."""
    provide(rig.dir, systemctl="", loginctl="", busctl="")
    env = {"PATH": f"{rig.dir}:{rig.env['PATH']}"} | ({} if "FAKE_NVML" in rig.env else {"CUDA_VISIBLE_DEVICES": ""})
    found = json.loads(rig.cli("doctor", "--json", status=status, env=env).stdout)
    return "\n".join(f"{each['level']} {each['topic']}: {each['text']} | {each['remedy']}" for each in found)


@pytest.mark.slow
def test_it_follows_a_cluster_through_its_troubles_and_starts_nothing(site):
    stranger = site.machine("stranger")
    assert "ok connection: the local server is not running" in findings(stranger, 0)
    assert stranger.processes() == []

    alice = site.user("alice")
    assert "problem workers: no worker takes your tasks | Run `taskyard login --worker`" in findings(alice, 1)
    worker = alice.add_worker("hers", "--cpus", 1, "--gpus", "none")
    found = findings(alice, 0)
    assert "from your login, knows you as alice (user)" in found
    assert "ok versions" in found
    assert "warning" not in found

    (older,) = cluster._check_versions(site.client.status().version, [replace(site.rig.worker(), version="0.0.1")])
    assert (older.level, "hers (0.0.1)" in older.text) == ("warning", True)

    kill(worker.pid)
    until(lambda: site.rig.worker().state == "dead")
    site.client.config(min_free_disk="900T")
    found = findings(site.rig, 1)
    assert "warning workers: hers is dead | It was killed" in found
    assert "problem disk: the server has" in found
    assert "warning systemd: the server will not come back after a reboot | Run `taskyard server install`" in found

    site.client.revoke_token("alice")
    assert "problem connection: the server does not know this token" in findings(alice, 1)


@pytest.mark.parametrize(
    ("state", "linger", "python", "expected"),
    [
        ("ActiveState=active\nUnitFileState=enabled", "yes", sys.executable, ["ok is enabled and active"]),
        ("ActiveState=active\nUnitFileState=enabled", "no", sys.executable, ["ok", "warning linger is off"]),
        ("ActiveState=failed\nUnitFileState=enabled", "yes", sys.executable, ["problem has failed"]),
        ("ActiveState=active\nUnitFileState=disabled", "yes", sys.executable, ["warning is not enabled"]),
        ("ActiveState=active\nUnitFileState=enabled", "yes", "/gone/bin/python", ["warning another installation"]),
    ],
)
def test_it_says_why_a_unit_would_not_come_back(rig, monkeypatch, state, linger, python, expected):
    provide(rig.dir, systemctl=state, loginctl=f"Linger={linger}")
    monkeypatch.setenv("PATH", str(rig.dir))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", python)
        systemd.write_units(rig.home, worker=False)
    for finding, wanted in zip(this_machine.check_systemd(rig.home), expected, strict=True):
        level, _, words = wanted.partition(" ")
        assert (finding.level, words in finding.text, bool(finding.remedy)) == (level, True, level != "ok")


def test_it_names_dependencies_that_are_missing_or_too_old(rig, monkeypatch):
    assert installation.unmet_requirements() == []
    needs = ("click>=999", "no-such-package", "absent; extra == 'ray'", "msgspec")
    (rig.dir / "METADATA").write_text("Name: taskyard\n" + "".join(f"Requires-Dist: {each}\n" for each in needs))
    made_up = PathDistribution(rig.dir)
    monkeypatch.setattr(
        installation, "distribution", lambda name: made_up if name == "taskyard" else distribution(name)
    )
    assert [each.text for each in this_machine.check_installation(rig.home) if each.level == "problem"] == [
        f"Taskyard needs click>=999, and {distribution('click').version} is installed",
        "Taskyard needs no-such-package, which is not installed",
    ]


def test_it_counts_the_gpus_and_reports_a_driver_that_fails(rig, library_folder):  # noqa: F811
    (driver := Driver(rig, library_folder)).install(24, 24)
    assert "ok GPUs: a worker here would offer 2 GPUs (2 Model 24)" in findings(rig, 0)
    driver.set("count", "!18")
    assert "problem GPUs: NVML: RM has detected an NVML/RM version mismatch" in findings(rig, 1)
