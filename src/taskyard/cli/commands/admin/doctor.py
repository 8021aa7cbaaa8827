"""The command `doctor`."""

from collections.abc import Iterator
from typing import get_args

import click

from taskyard.cli.doctor.findings import Finding, Topic, from_error
from taskyard.cli.options import json_option
from taskyard.cli.terminal import print_json, say, say_sentences
from taskyard.client import TaskyardError
from taskyard.model.text import plural
from taskyard.system.home import Home


@click.command()
@json_option
def doctor(as_json: bool) -> int:
    """Check the set-up, and say how to fix each problem.

    It checks the installation, the connection to the server, versions, workers, disk space, GPUs and systemd. It starts
    no server, and changes nothing. The exit status is 1 if it finds a problem, and 0 if it finds only warnings.
    """
    findings = sorted(_examine(Home()), key=lambda each: get_args(Topic).index(each.topic))
    problems, warnings = (sum(each.level == level for each in findings) for level in ("problem", "warning"))
    if as_json:
        print_json(findings)
    else:
        for each in findings:
            say_sentences(f"[{each.level}] {each.topic}: {each.text}")
            if each.remedy:
                say_sentences(f"  {each.remedy}")
        say(f"{plural(problems, 'problem')}, {plural(warnings, 'warning')}")
    return 1 if problems else 0


def _examine(home: Home) -> Iterator[Finding]:
    """Run every check. One that cannot finish, as in a broken installation, is itself a finding."""
    from taskyard.cli.doctor import cluster, this_machine

    checks: dict[Topic, Iterator[Finding]] = {
        "installation": this_machine.check_installation(home),
        "connection": cluster.check(home),
        "disk": this_machine.check_disk(home, cluster.min_free_disk()),
        "GPUs": this_machine.check_gpus(),
        "systemd": this_machine.check_systemd(home),
    }
    for topic, check in checks.items():
        try:
            yield from check
        except (TaskyardError, OSError, ImportError) as error:
            yield from_error(topic, f"it could not be checked: {error}\nFix that, and run `taskyard doctor` again.")
