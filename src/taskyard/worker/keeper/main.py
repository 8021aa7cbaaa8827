"""A keeper runs one attempt at a time, and is responsible for its whole process tree.

It is a subreaper, so the attempt has ended exactly when the keeper has no children. If its link to the agent closes, it
kills the tree, writes the end into the journal's annex, and exits. On a root worker it switches permanently to the
task's account before it opens anything for the task.
"""

import os
import socket
import time
from functools import partial

from msgspec.structs import replace

from taskyard.model.messages.wire import Ended
from taskyard.model.process_state import ProcessState
from taskyard.model.states import Cause
from taskyard.worker.disk.account_dirs import AccountDir
from taskyard.worker.disk.journal import Annex, End, Start
from taskyard.worker.host import accounts, tree
from taskyard.worker.host.accounts import Account
from taskyard.worker.keeper import submitter_state
from taskyard.worker.keeper.agent_link import AgentLink
from taskyard.worker.keeper.attempt import Attempt
from taskyard.worker.keeper.confinement import confinement_for
from taskyard.worker.keeper.launcher import Launcher, LaunchError
from taskyard.worker.keeper.messages import Finished, Launch, Retire
from taskyard.worker.keeper.preparing import Preparation
from taskyard.worker.keeper.signals import SignalWatch
from taskyard.worker.options import WorkerOptions
from taskyard.worker.preparation import cache, plan


class Keeper:
    """The main loop of a keeper process. Creating it gives the process its own session and signal handlers."""

    def __init__(self, link: socket.socket, options: WorkerOptions) -> None:
        self._options = options
        self._agent = AgentLink(link)
        self._launcher = Launcher(options)
        self._confinement = confinement_for(options)
        self._spool = options.spool  # the folder for output, which changes if the keeper switches accounts
        self._new_recipe = b""  # until it is loaded; the agent sends it once, even if that launch fails early
        self._annex = Annex(options.journal)
        os.setsid()
        tree.become_subreaper()
        self._signals = SignalWatch()
        name = options.name or ""
        self._preparation = Preparation(self._agent, self._signals, name, shared_files=options.shared_files)
        cache.use_root(plan.cache_root(options, None))

    def run(self) -> None:
        """Run the attempts that the agent sends, until it retires this keeper or dies."""
        agent = self._agent
        ends: list[End] = []  # that of the last attempt, since the agent may die before it has written it
        while not agent.is_closed:
            if agent.launches:
                launch = agent.launches.popleft()
                self._signals.got_term = False
                if not self._journal_start(launch, ends):
                    agent.decline_successors(even_if_none=True)
                    agent.send(Finished(None))
                    continue
                ends = [record := self._run_attempt(launch)]
                if launch.halts_on_failure and record.end.has_failed:
                    agent.decline_successors(even_if_none=True)
                agent.send(Finished(record.end, record.brief))
            elif not agent.pending:
                agent.receive()
            elif isinstance(message := agent.pending.pop(0), Retire):
                return
            elif isinstance(message, Launch):
                agent.accept(message)
        self._annex.add(*ends)

    def _journal_start(self, launch: Launch, ends: list[End]) -> bool:
        """Make sure that an attempt's start is in the journal. Return False if the disk refused.

        The agent has already written it, unless the attempt is a successor. The end before a successor is written too,
        since the agent may not have read it yet.
        """
        uid = launch.account.uid if launch.account else None
        return not launch.is_successor or self._annex.add(*ends, Start(launch.key, time.time(), uid=uid))

    def _run_attempt(self, launch: Launch) -> End:
        """Take on the submitter's state and account if need be, run one attempt, and return how it ended."""
        started_at = time.time()
        self._new_recipe = launch.recipe or self._new_recipe
        try:
            if launch.process:
                switches_account = launch.account is not None
                self._launcher.limits = submitter_state.adopt(launch.process, switches_account=switches_account)
            if launch.account and not self._launcher.account:
                self._become(_with_chosen_group(launch.account, launch.process))
            if end := self._prepare(launch):
                return End(end)
            attempt = Attempt(launch, self._agent, self._launcher, self._confinement, self._signals, self._spool)
            return End(attempt.run(), attempt.output.writer.brief)
        except LaunchError as error:
            detail = f"{error.detail} (on worker {self._options.name})"
            return End(Ended(launch.key, Cause.LAUNCH_FAILED, started_at, time.time(), error.exit_code, None, detail))

    def _prepare(self, launch: Launch) -> Ended | None:
        """Load a new recipe, and make ready what it needs. If that fails or is stopped, return the attempt's end."""
        launcher, preparation = self._launcher, self._preparation
        if self._new_recipe:
            launcher.load(self._new_recipe)
            self._new_recipe = b""
            preparation.begin(launcher.recipe, launch)
        if preparation.pending:
            return preparation.run(launcher.recipe, launch, partial(launcher.variables_so_far, launch), self._spool)
        return None

    def _become(self, account: Account) -> None:
        """Switch this keeper to the task's account.

        The worker's folder is closed to the account, so what the keeper needs of it is opened first.
        """
        import tempfile  # noqa: F401 - for scripts; this Python's own files may be closed to the account too

        import taskyard.worker.keeper.guest
        import taskyard.worker.keeper.source  # noqa: F401

        plan.import_builders()
        try:
            account_dir = os.open(AccountDir(self._options, account.uid).folder, os.O_PATH | os.O_DIRECTORY)
            self._annex.open()
            accounts.become(account)
        except OSError as error:
            raise LaunchError(
                "cannot switch to the account", account.name.encode(), None, error.strerror or ""
            ) from None
        self._spool = f"/proc/self/fd/{account_dir}/spool"
        self._launcher.serve(account, account_dir)
        cache.use_root(plan.cache_root(self._options, account))


def _with_chosen_group(account: Account, submitter: ProcessState | None) -> Account:
    """Return the account with the submitter's primary group, which `newgrp` may have changed."""
    if submitter and submitter.uid == account.uid and submitter.gid in account.groups:
        return replace(account, gid=submitter.gid)
    return account
