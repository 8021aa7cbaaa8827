"""Run the chosen benchmarks, and print a Markdown table. The exit status is 1 if any misses its target."""

import os
import platform
import re
import sys
from pathlib import Path

import click
import psutil

import taskyard
from benchmarks.cleanup import run_and_clean_up
from benchmarks.measuring import MissingInput, Plan, Race, WrongOutcome
from benchmarks.peers import charts
from benchmarks.peers.driver import SET_UPS
from benchmarks.rows import ROWS

_NAMES = "\b\n" + "\n".join(f"{name:16}{row.__doc__}" for name, row in ROWS.items())


def _file_system(folder: Path) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype


def _machine(plan: Plan) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Taskyard {taskyard.__version__}, Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores of"
        f" {model[1] if model else platform.machine()}, state on {_file_system(plan.disk)}."
        f" Scale {plan.scale:g}, {plan.repeats} repeats."
    )


@click.command(help=__doc__, epilog=_NAMES)
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--scale", type=click.FloatRange(0.001), default=1.0, help="Multiply the sizes. The targets are set for 1."
)
@click.option(
    "--disk",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default="/var/tmp",
    show_default=True,
    help="The folder in which the servers keep their state.",
)
@click.option(
    "--peer", "peers", multiple=True, type=click.Choice(list(SET_UPS)[1:]), help="Race only these; can be repeated."
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/bench",
    show_default=True,
    help="The folder for the table and the plot of the races.",
)
def main(names: tuple[str, ...], repeats: int, scale: float, disk: Path, peers: tuple[str, ...], out: Path) -> None:
    if not Path(taskyard.__file__).is_relative_to(sys.prefix):
        raise click.UsageError("Taskyard is installed as editable, which is not what users run. Use `make bench`.")
    if _file_system(disk) in ("tmpfs", "ramfs"):
        raise click.UsageError(f"{disk} is in memory, where commits cost nothing. Give --disk a folder on a disk.")
    for name in [name for name in os.environ if name.startswith("TASKYARD_")]:
        del os.environ[name]
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # the worker gets as many slots as xargs
    sys.exit(run_and_clean_up(lambda folder: _run(names, Plan(scale, repeats, folder, peers), out), disk))


def _run(names: tuple[str, ...], plan: Plan, out: Path) -> int:
    """Run the named benchmarks, or all of them. Print their results, and return the exit status."""
    all_met, races = True, []
    click.echo(f"{_machine(plan)}\n\n| Name | Work | Result | Target | Verdict | From |\n|---|---|---|---|---|---|")
    for name in names or ROWS:
        try:
            for result in ROWS[name](plan):
                if isinstance(result, Race):
                    races.append(result)
                    continue
                all_met &= result.met
                figure, target = f"{result.value:.2f}{result.unit}", f"{result.relation} {result.target:g}{result.unit}"
                cells = [name, result.work, figure, target, "met" if result.met else "MISSED", result.behind]
                click.echo(f"| {' | '.join(cells)} |")
        except MissingInput as error:
            all_met &= not names
            click.echo(f"| {name} | | | | skipped | {error} |")
        except (WrongOutcome, taskyard.TaskyardError) as error:
            all_met = False
            click.echo(f"| {name} | | | | FAILED | {' '.join(str(error).split())} |")
    if races:
        out.mkdir(parents=True, exist_ok=True)
        (out / "peers.md").write_text(f"{_machine(plan)}\n\n{charts.table(races)}")
        charts.plot(races, out / "peers.png")
        click.echo(f"\n{charts.table(races)}\nThis table and its plot are in {out}.")
    return 0 if all_met else 1


if __name__ == "__main__":
    main()
