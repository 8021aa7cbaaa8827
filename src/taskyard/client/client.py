"""`taskyard.Client` and `taskyard.Job`, which can do all that the command line does."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Unpack

from taskyard.client.requests.calendar import CalendarRequests
from taskyard.client.requests.calls import CallRequests
from taskyard.client.requests.services import ServiceRequests
from taskyard.client.requests.unattended import UnattendedRequests
from taskyard.client.submission.specs import Id, JobId, Options, Text, UpdateOptions, job_spec, with_defaults
from taskyard.model import api
from taskyard.model.command.spec import JobSpec
from taskyard.model.states import State, job_state

if TYPE_CHECKING:
    from taskyard.client.code.fetching import Fetched


class Client(CallRequests, CalendarRequests, UnattendedRequests, ServiceRequests):
    """Submits and manages jobs, as the command line does.

    ```python
    client = taskyard.Client()
    job = client.submit(["gzip", "-k", "{}"], each=["a.txt", "b.txt"], mem="1G")
    print(job.wait())
    ```

    With no arguments, it uses the same server as the `taskyard` command. `server` is a join string or `"unix:/PATH"`,
    and overrides `TASKYARD_SERVER`. `home` overrides `TASKYARD_HOME`.

    The client starts the local server when a request needs it, unless `start` is false. A wait never starts a server
    that somebody has stopped meanwhile. With `revive=False`, no later request does either.

    Methods that take `ids` accept a number, a `Job`, a string such as `"12.3"`, `"12-20"`, `"last"` or `"all"`, a
    list of those, or a `JobFilter`.

    It holds no connection between requests, so threads and forked processes may share it. It checks a request before
    sending it, so that a mistake starts no server.
    """

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        """There is nothing to close."""

    def submit(self, command: Iterable[Text] | None = None, **options: Unpack[Options]) -> Job:
        """Submit a command, and return its `Job` as soon as the server has saved it.

        `command` is a list of arguments; for a shell command, give `shell="..."` instead. The options are those of
        `taskyard submit`, with `_` for `-`, as in `gpus=1, max_running=4`. `each`, `commands` and `table` take lists
        instead of file names, and `script` takes the script's text. The job inherits this process's directory and
        environment.
        """
        return self.submit_spec(job_spec(command, with_defaults(options)))

    def estimate(self, command: Iterable[Text] | None = None, **options: Unpack[Options]) -> api.Estimate:
        """Return when a job would start and end if it were submitted now. It takes what `submit` takes."""
        return self.estimate_spec(job_spec(command, with_defaults(options)))

    def submit_spec(self, spec: JobSpec) -> Job:
        """Submit a job that is already described by a `JobSpec`. Most programs use `submit` instead."""
        submitted = self.create_job(spec)
        return Job(self, submitted.id, notices=submitted.notices)

    def resubmit(
        self, id: Id, command: Iterable[Text] | None = None, *, same_code: bool = False, **changes: Unpack[Options]
    ) -> Job:
        """Submit one of your jobs again, as `taskyard resubmit` does, and return the new `Job`.

        `command` and the options of `submit` replace the old job's. `after=[]` drops its dependencies. The new job
        takes the project as it is now, or with `same_code` the old job's stored snapshot.
        """
        from taskyard.client.submission.resubmitting import revised

        spec, notices = revised(self.submission(id), command, changes, same_code=same_code)
        job = self.submit_spec(spec)
        job.notices[:0] = notices
        return job

    def job(self, id: Id) -> Job:
        """Look up a job, or one task of it, by an id such as `12`, `"12.3"` or `"last"`."""
        found = self._look_up(id)
        return Job(self, found.id, found.index)

    def deploy(
        self, context: object, replicas: int = 1, *, detach: bool = False, timeout: float | None = None
    ) -> api.ContextView:
        """Load replicas of a context ahead of its calls, and return once they are ready.

        They stay loaded until `undeploy`, or until this process ends. With `detach`, they outlive this process. If
        loading fails, its exception is raised here. Raise `TimeoutError` after `timeout` seconds.
        """
        from taskyard.client.calls import deploying

        return deploying.deploy(self, context, replicas, detach, timeout)

    def undeploy(self, context: object) -> None:
        """End a context's deployment. Each replica then exits once it has been idle for the context's `keep`.

        Give the context as it was given to `deploy`, or its id.
        """
        from taskyard.client.calls import deploying

        deploying.undeploy(self, context)


class Job(JobId):
    """A handle on a job, or on one task of it.

    `Client.submit` and `Client.job` return one. Pass it wherever an id is expected. `id` is the job's number, and
    `index` is the task's index, or None for the whole job. `notices` lists the warnings that `taskyard submit` would
    have printed.
    """

    def __init__(self, client: Client, id: int, index: int | None = None, *, notices: Iterable[str] = ()) -> None:
        super().__init__(id, index)
        self.client = client
        self.notices = list(notices)  # the warnings that `taskyard submit` would have printed

    def __repr__(self) -> str:
        return f"<taskyard.Job {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[str, int, int | None]:
        return str(self.client.named_endpoint), self.id, self.index

    def task(self, index: int) -> Job:
        """Return a `Job` that stands for the task with this index."""
        return Job(self.client, self.id, index)

    @property
    def state(self) -> State:
        """The current state, such as `"running"`."""
        return job_state(self.client.wait(self, timeout=0).counts)

    def wait(self, timeout: float | None = None) -> State:
        """Wait for it to finish, and return its final state.

        A job that fails raises no error, so compare the state with `"succeeded"`. Raise `TimeoutError` after `timeout`
        seconds.
        """
        progress = self.client.wait(self, timeout)
        if not progress.finished:
            raise TimeoutError(f"job {self} is still {job_state(progress.counts)} after {timeout} seconds")
        return job_state(progress.counts)

    def show(self, **options: Any) -> api.JobView:
        """Return the job with its tasks and attempts. The options are those of `Client.show`."""
        return self.client.show(self, **options)

    def logs(self, stream: Literal["stdout", "stderr"] = "stdout") -> bytes:
        """Return what the latest attempt of each task has written to `stream` so far, in index order.

        To read a large output in pages, or to follow it, use `Client.output`.
        """
        pages = self.client.output(self, api.OutputQuery(stream=stream))
        return b"".join(piece.data for page in pages for piece in page.pieces)

    def results(self, timeout: float | None = None) -> list[Any]:
        """Wait for the calls of an `Executor(detach=True)`, and return their values in the order of submission.

        For a handle on one task, the list has only that call's value. If a call failed, its exception is raised. Raise
        `TimeoutError` after `timeout` seconds.
        """
        from taskyard.client.calls import deploying

        return deploying.results(self.client, self, timeout)

    def fetch(self, folder: str | os.PathLike[str] | None = None, *, force: bool = False) -> Fetched:
        """Fetch the files that it wrote on workers without your files, as `Client.fetch` does."""
        return self.client.fetch(self, folder, force=force)

    def why(self) -> api.Why:
        """Return every reason why it is waiting, and when it is expected to start and end."""
        return self.client.why(self)

    def cancel(self, *, waiting: bool = False) -> api.ControlReply:
        """Cancel it. With `waiting`, cancel only the tasks that have not started."""
        return self.client.cancel(self, waiting=waiting)

    def hold(self) -> api.ControlReply:
        """Keep its waiting tasks from starting until they are released."""
        return self.client.hold(self)

    def pause(self) -> api.ControlReply:
        """Freeze its running tasks until they are released."""
        return self.client.pause(self)

    def release(self) -> api.ControlReply:
        """Let its held tasks start, and its paused ones go on."""
        return self.client.release(self)

    def signal(self, signal: int | str, *, to: str = "all") -> api.ControlReply:
        """Send a signal to its running tasks, as `Client.signal` does."""
        return self.client.signal(self, signal, to=to)

    def requeue(self, *, hold: bool = False) -> api.ControlReply:
        """Put its running or finished tasks back in the queue."""
        return self.client.requeue(self, hold=hold)

    def retry(self, **options: Any) -> api.ControlReply:
        """Run the tasks that did not succeed again. The options are those of `Client.retry`."""
        return self.client.retry(self, **options)

    def resubmit(self, command: Iterable[Text] | None = None, **changes: Any) -> Job:
        """Submit it again with some options changed, as `Client.resubmit` does, and return the new `Job`."""
        return self.client.resubmit(self, command, **changes)

    def update(self, **changes: Unpack[UpdateOptions]) -> api.ControlReply:
        """Change what its tasks ask for, as `Client.update` does."""
        return self.client.update(self, **changes)
