"""Programs with an executor. Each submits one job of calls, perhaps with a context, and waits for the results.

A program is run by a user or by a task. It may die at any point, and the server then releases its jobs a little later.
"""

from taskyard.core.scheduler import events
from taskyard.model.calls import Append
from taskyard.model.command.python_spec import PythonSpec, ReplicaSpec
from taskyard.model.errors import TaskyardError

_CONTEXTS = [
    ({"mem": "3G"}, None, "1s"),
    ({"gpus": 1}, 1, "1h"),
    ({"gpus": 0.5, "mem": "1G"}, 2, "1h"),
    ({}, 1, "3s"),
]
_RESEND_SECONDS = 0.7
_LEASE_SECONDS = 2.0


def _python(**fields):
    return PythonSpec(executable="python", version="3.12", **fields)


class Client:
    """`random` decides all that it asks for, so a task that is run again asks for the same."""

    def __init__(self, world, random, options, process=None):
        self.world, self.process = world, process
        self.options = dict(options)
        self.chunks = [random.choice([1, 1, 3] if process else [1, 3, 12]) for _ in range(random.choice([1, 1, 2]))]
        if world.uses("long maps", random):
            self.chunks = [8]
        self.detach = random.random() < 0.25
        self.waits = not self.detach and random.random() < 0.9
        self.model = random.randrange(len(_CONTEXTS)) if world.uses("contexts", random) else None
        self.deploys = self.model is not None and not process and random.random() < 0.25
        self.job = self.context = None
        self.size, self.answered = 0, set()
        self.alive, self.requests_out = True, 0
        world.clients.append(self)
        if self.model is None:
            self._submit_job()
        else:
            self._submit_context()

    def _ask(self, handler, then, *, even_if_dead=False):
        """Send a request again and again until it is answered. A refusal ends the program."""
        pending = [True]

        def settle(outcome=None):
            if pending:
                pending.clear()
                self.requests_out -= 1
                if isinstance(outcome, TaskyardError):
                    self.end()
                elif self.alive:
                    then(outcome)

        def send():
            if not (self.alive or even_if_dead):
                settle()
            elif pending:
                self.world.server.request(lambda: handler(self.world.server.scheduler), settle, settle)
                self.world.time.after(_RESEND_SECONDS, send)

        self.requests_out += 1
        send()

    def _submit(self, kind, options, then):
        """The server knows a repeated submission by its key."""
        submitter = self.process and self.process.task[0]
        self._ask(lambda scheduler: self.world.server.submit((self, kind), options, submitter), then)

    def _submit_context(self):
        size, most, keep = _CONTEXTS[self.model]
        shared = {name: self.options[name] for name in ("user", "queue", "labels") if name in self.options}
        key = f"{self.model}{len(shared.get('queue', ''))}{len(shared)}".zfill(64)
        replicas = ReplicaSpec(key=key, load=key, max_replicas=most, keep=keep)
        self.options = {name: value for name, value in self.options.items() if name not in ("gpus", "gpu_mem")}
        self._submit("context", size | shared | {"python": _python(replicas=replicas)}, self._have_context)

    def _have_context(self, context):
        self.context = context
        if not self.deploys:
            self._submit_job()
            return

        def deploy(scheduler):
            if context in scheduler.jobs and scheduler.jobs[context].is_context:
                scheduler.handle(events.Deploy(context, 1, self.detach))

        self._ask(deploy, lambda _: self._submit_job())

    def _submit_job(self):
        parent = self.process and "{}.{}".format(*self.process.task)
        group = "" if self.process else f"{self.options['user']} {self.options.get('max_running')}"
        python = _python(context=self.context, detach=self.detach, parent=parent, group=group)
        self._submit("calls", self.options | {"python": python}, self._have_job)

    def _have_job(self, job):
        self.job = job
        self.world.promises.acknowledged.append(job)
        self._append()

    def _append(self, _=None):
        if not self.chunks:
            self._end_if_done()
            return
        start, count = self.size, self.chunks[0]

        def add(scheduler):
            append = Append(self.job, start, [b"call"] * count)
            if not scheduler.jobs.accepts(append):
                raise TaskyardError("the job was given up")
            scheduler.handle(events.AddCalls(append))

        def added(_):
            self.size += self.chunks.pop(0)
            self._append()

        self._ask(add, added)

    def hear(self, outcome):
        if outcome.job == self.job:
            self.answered.update(range(outcome.start, outcome.stop))
            self.world.time.after(0.001, self._end_if_done)

    def _end_if_done(self):
        if self.alive and not self.chunks and (len(self.answered) >= self.size or not self.waits):
            self.end(has_died=not (self.waits or self.detach))

    def end(self, *, has_died=False):
        if not self.alive:
            return
        self.alive = False
        self.requests_out += 1
        self.world.time.after(_LEASE_SECONDS if has_died else 0.001, self._release)
        if self.process:
            self.process.machine.exit_if_done(self.process)

    def _release(self):
        """This stands for the end of the lease too, so it covers a job whose id never reached the program."""
        world, has_lease_ended = self.world, self.world.random.random() < 0.5

        def release(scheduler):
            scheduler.handle(events.CloseJob(world.server.job_of((self, "calls")) or 0))
            context = scheduler.jobs.info(world.server.job_of((self, "context")))
            is_in_use = context and any(each.alive and each.context == context.id for each in world.clients)
            if context and context.is_context and not is_in_use:
                scheduler.handle(events.ContextAttended(context.id, False))
                scheduler.handle(events.CloseJob(context.id))
                if has_lease_ended and not scheduler.jobs.has_calls_to_come(context.id):
                    scheduler.handle(events.RetireReplicas(context.id))

        self.requests_out -= 1
        self._ask(release, lambda _: None, even_if_dead=True)
