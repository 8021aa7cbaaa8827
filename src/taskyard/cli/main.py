"""The `taskyard` command: find the subcommand, run it, and turn what goes wrong into a line or two."""

import errno
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import click

from taskyard import __version__
from taskyard.cli.terminal import tell
from taskyard.model.errors import Forbidden, NotFound, TaskyardError, Unauthorized, Unavailable
from taskyard.system.home import login_path

SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "Submit": {
        "submitting": ("run", "submit"),
        "resubmitting": ("resubmit",),
        "schedules": ("schedules",),
        "services": ("service",),
    },
    "Watch": {
        "listing": ("ls",),
        "watching": ("show", "wait", "why"),
        "logs": ("logs",),
        "code": ("fetch",),
        "top": ("top",),
        "web": ("web",),
        "notify": ("notify",),
    },
    "Control": {"control": ("cancel", "signal", "retry", "requeue", "hold", "pause", "release", "update", "prune")},
    "Reach a running job": {"inside": ("exec", "attach"), "services": ("forward",)},
    "Machines": {
        "admin.machines": ("machines",),
        "admin.workers": ("workers", "forget"),
        "admin.draining": ("drain", "resume"),
        "admin.worker": ("worker",),
        "admin.pools": ("pools",),
        "contexts": ("contexts",),
    },
    "Sharing": {
        "admin.queues": ("queues",),
        "usage": ("usage",),
        "admin.bookings": ("reserve", "bookings"),
        "admin.tokens": ("token",),
        "admin.access": ("login", "logout"),
    },
    "Set-up": {
        "admin.server": ("server",),
        "admin.config": ("config",),
        "admin.doctor": ("doctor",),
        "admin.completion": ("completion",),
        "admin.slurm_path": ("slurm-path",),
    },
    "Simulate": {"simulating": ("export", "simulate")},
}
_MODULES = {name: module for modules in SECTIONS.values() for module, names in modules.items() for name in names}

# Names that other tools give to our commands, so that an unknown command can suggest the right one.
_FOREIGN_NAMES = {
    **dict.fromkeys(("list", "ps", "queue", "jobs", "status"), "ls"),
    **dict.fromkeys(("kill", "rm", "delete"), "cancel"),
    **{name: f"server {name}" for name in ("start", "stop", "restart")},
    "suspend": "pause",
    "unpause": "release",
    "help": "--help",
}
# The commands that need no hint about which server is in use, or give one themselves.
_ABOUT_THE_SET_UP = ("server", "login", "logout", "doctor", "completion", "slurm-path", "simulate")


class _Commands(click.Group):
    """The top-level group. It imports a command's module only when that command is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(
            import_module(f"taskyard.cli.commands.{_MODULES[cmd_name]}"), cmd_name.replace("-", "_")
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            status = super().invoke(ctx)
            if ctx.invoked_subcommand not in _ABOUT_THE_SET_UP and os.path.exists(login_path()):
                from taskyard.cli import hidden_server

                hidden_server.mention(only_once=True)
            return status
        except BrokenPipeError:  # click would exit with 1, which says that the work failed
            return 128 + signal.SIGPIPE
        except KeyboardInterrupt:
            _exit_interrupted()

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Find the command, and suggest a similar one if there is none of that name."""
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            from difflib import get_close_matches

            close = (
                [_FOREIGN_NAMES[args[0]]] if args[0] in _FOREIGN_NAMES else get_close_matches(args[0], _MODULES, n=1)
            )
            guess = "".join(f" Did you mean {name}?" for name in close)
            raise click.UsageError(f"there is no command {args[0]!r}.{guess}", ctx)
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands in `--help` under the headings of `SECTIONS`."""
        for title, modules in SECTIONS.items():
            commands = (self.get_command(ctx, name) for names in modules.values() for name in names)
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:10}", each.get_short_help_str(64)) for each in commands if each])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="taskyard %(version)s")
def taskyard() -> None:
    """Queue commands and run them on the machines that you have.

    \b
      taskyard run -- echo hello
      taskyard run --each files.txt -- gzip -k {}
      taskyard submit --gpus 1 --time 2h -- python train.py

    The first command that you run starts a local server in the background. Name jobs by id: 12 is a job, 12.3 is one
    of its tasks, and 12-20 is a range of jobs. `last` and `all` also work, and so do filters such as
    --name 'train-*' and --state failed.
    """


def main() -> None:
    """Run the command in `sys.argv`, and exit the process with its status."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115 - it was closed, as by >&-
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, stream)
    try:
        status = _run()
        sys.stdout.flush()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except OSError as error:
        place = error.filename or ("cannot write" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "cannot continue")
        status = _print_error(f"{place}: {error.strerror}. Fix that, and try again.", 1)
    os._exit(status)  # tearing the interpreter down would take a tenth of the whole command


def _exit_interrupted() -> NoReturn:
    """Exit after Ctrl-C, by dying of SIGINT when in the foreground of a terminal.

    A shell leaves a loop or a script on Ctrl-C only if the command died of the signal. It reports 130 for that.
    """
    with suppress(OSError):
        if os.getsid(0) != os.getpid() and os.tcgetpgrp(2) == os.getpgrp():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
    os._exit(128 + signal.SIGINT)


def _run() -> int:
    """Run the command, print any error, and return the exit status."""
    try:
        status = taskyard.main(prog_name="taskyard", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return 2
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "taskyard"
        return _print_error(f"{' '.join(_reworded(error)[:300].split())}\nSee `{path} --help`.", 2)
    except TaskyardError as error:
        _print_error(str(error), error.exit_status)
        if isinstance(error, Unauthorized | Forbidden | NotFound | Unavailable) and os.path.exists(login_path()):
            from taskyard.cli import hidden_server

            hidden_server.mention_after_refusal()
        return error.exit_status
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return status if isinstance(status, int) else 0


def _reworded(error: click.UsageError) -> str:
    """Return Click's error message in the style of Taskyard's own messages."""
    if type(error) is click.BadParameter and isinstance(error.param, click.Option):
        return f"{max(error.param.opts, key=len)}: {error.message}"
    if isinstance(error, click.NoSuchOption):  # each release of Click words this in its own way
        guesses = " or ".join(map(repr, sorted(error.possibilities or ())))
        return f"there is no option {error.option_name!r}." + (f" Did you mean {guesses}?" if guesses else "")
    message = error.format_message().replace("No such ", "there is no ", 1)
    return message[:1].lower() + message[1:]


def _print_error(message: str, status: int) -> int:
    """Print an error to stderr, and return `status` for the caller to exit with."""
    with suppress(OSError):
        tell(f"error: {message}")
    return status
