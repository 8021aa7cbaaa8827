"""Programs whose calls take the futures of other calls, and that may run again to resume them.

A run spreads its graph over one or two jobs. Each job has a client of its own, so either may lag or die alone.
"""

from random import Random

from msgspec.structs import replace

from taskyard.core.scheduler import events
from taskyard.model.addressing.spans import positions
from taskyard.model.call_graph import Ending, Link
from taskyard.model.calls import Append
from taskyard.model.command.python_spec import PythonSpec
from taskyard.model.errors import TaskyardError
from taskyard.model.messages import wire
from taskyard.model.states import UNFINISHED, Cause, Rerun, State
from tests.core.faults.clients import Client

_MOST_RUNS = 3


class Graphs:
    """Starts the programs, gives calls their results, and checks what becomes of those."""

    def __init__(self, world):
        self.world, self.store = world, world.store
        self.random = Random(f"graphs {world.seed}")  # so that other seeds are as they would be without graphs
        self.is_used = world.seed % 10 == 3 or world.seed % 20 == 0
        self.links = {}  # by task: its link, as its client has sent it
        self.made = {}  # by task: each result that it has really returned
        self.clients = {}  # by job

    def begin(self, within_seconds):
        for number in range(self.random.randint(1, 3) if self.is_used else 0):
            self.world.time.after(self.random.uniform(0, within_seconds), Run, Program(self, f"program {number}"))

    def with_result(self, process, end):
        """Return the end of a process, with a result if it is a call of a graph that has succeeded."""
        if process.task[0] not in self.clients or end.cause is not Cause.EXITED or end.exit_code:
            return end
        value = repr((process.task, end.key)).encode()
        self.made.setdefault(process.task, set()).add(value)
        return replace(end, values=[value], blobs=[value.hex()] if process.task[1] % 2 else [])

    def committed(self, effects):
        for outcome in effects.changes.outcomes:
            for at, position in enumerate(range(outcome.start, outcome.stop)):
                self._check_outcome((outcome.job, position), outcome, at)
        for _, message in effects.messages:
            if isinstance(message, wire.Assign) and message.job in self.clients:
                for task in ((message.job, position) for position in positions(message.spans)):
                    self._check_inputs(task)

    def _check_outcome(self, task, outcome, at):
        if (link := self.links.get(task)) is None:
            return
        if link.joins and outcome.state is State.SUCCEEDED:
            assert outcome.values[at] in self.made[link.inputs[0][1:]], "a resumed call got another call's result"
            self.made[task] = {outcome.values[at]}
            self.world.promises.succeeded.add(task)
        if "no longer kept" in outcome.detail:
            run = self.clients[task[0]].run
            assert run.is_broken or self.world.promises.aborted, "a result was forgotten while its future lived"

    def _check_inputs(self, task):
        """The server can fill in a call that is being sent, and with the results that its sources really returned."""
        if (link := self.links.get(task)) is None:
            return
        assert not link.joins, "a call ran again, although it had joined an earlier one"
        assert self.store.links.get(task) == link, "a call was sent without its link"
        for _, *source in link.inputs:
            value = self.store.values.get(tuple(source))
            assert value in self.made.get(tuple(source), ()), "a call was sent without the result of its argument"
            assert set(self.store.blobs_of[value]) <= self.store.needed_blobs.get(task, set()), "a blob was not kept"

    def is_hopeless(self, explainer, job, position):
        """Whether a call waits for another that can never start."""
        cluster = explainer.cluster
        call = cluster.graph.linked.get(job.id, {}).get(position)
        for source, at in call.sources if call else ():
            other = cluster.jobs.get(source)
            if other and at < other.tasks.size and (status := other.tasks.at(at)).state == "waiting":
                if not explainer.explain(other, [(at, at + 1)]).can_fit:
                    return True
                if status.gate == "pending" and self.is_hopeless(explainer, other, at):
                    return True
        return False

    def at_the_end(self, cluster):
        links = {task: link for task, link in self.store.links.items() if task[0] in self.store.open}
        for job, position in links:
            assert self.store.status(job, position).state in (*UNFINISHED, State.SKIPPED, State.LOST), "a link was kept"
        in_memory = {(job, at) for job, calls in cluster.graph.linked.items() if job in self.store.open for at in calls}
        assert in_memory == set(links), "the links in memory differ from the stored ones"
        needed = {each[1:] for link in self.store.links.values() for each in link.inputs}
        assert set(self.store.values) <= needed, "a result was kept that no call needs"
        assert set(self.store.needed_blobs) <= set(self.store.links), "a blob was kept that no call needs"


class Program:
    """A graph of calls, and what its runs so far have submitted."""

    def __init__(self, graphs, name):
        random = graphs.random
        self.graphs, self.name, self.runs = graphs, name, 0
        self.resumes = random.random() < 0.6
        size = random.choice([3, 8, 20])
        self.parents = [random.sample(range(node), min(node, random.choice([0, 1, 1, 2, 3]))) for node in range(size)]
        self.options = {
            "user": random.choice(["ann", "bob"]),
            "retries": random.choice([0, 1, 3]),
            "rerun": random.choice([Rerun.IF_DEAD, Rerun.IF_DEAD, Rerun.ALWAYS, Rerun.NEVER]),
            "max_running": random.choice([None, None, 2]),
            "max_fails": random.choice([None] * 6 + [1]),
            "preemptible": random.random() < 0.2,
        }
        self.submitted = {}  # by a node and the tasks that did the work of its parents: the task that does its own


class Run:
    """One run of a program."""

    def __init__(self, program):
        self.program, self.graphs, self.world = program, program.graphs, program.graphs.world
        program.runs += 1
        random = self.graphs.random
        self.is_broken = False  # one of its clients has died
        self.heard = {}  # by task: its first ending
        self.clients = [GraphClient(self) for _ in range(random.choice([1, 2]))]
        self.places, self.joins, self.keys, origins = [], {}, {}, []
        for node, parents in enumerate(program.parents):
            client = random.choice(self.clients)
            self.places.append((client, len(client.nodes)))
            client.nodes.append(node)
            self.keys[node] = node, *(origins[parent] for parent in parents)
            task, origin = program.submitted.get(self.keys[node], (None, None))
            if task and self._may_succeed(task):
                self.joins[node] = task
            origins.append(origin if node in self.joins else object())
        self.origins = origins
        for client in self.clients:
            client.start()

    def _may_succeed(self, task):
        store = self.world.store
        is_saved = task[1] < sum(store.counts[task[0]].values())
        return is_saved and store.status(*task).state in (*UNFINISHED, State.SUCCEEDED)

    def link_of(self, node, position):
        """Return the call's link, or None if it has none."""
        if node in self.joins:
            return Link(position, [(0, *self.joins[node])], joins=True)
        places = [self.places[parent] for parent in self.program.parents[node]]
        return Link(position, [(0, client.job or 0, at) for client, at in places]) if places else None

    def client_ended(self, has_died):
        self.is_broken |= has_died
        program, world = self.program, self.world
        if program.resumes and program.runs < _MOST_RUNS and not any(client.alive for client in self.clients):
            world.time.after(self.graphs.random.choice([0.01, 0.5, 3]), self._run_again)

    def _run_again(self):
        if self.world.is_healed:
            return
        Run(self.program)
        self.world.time.after(self.graphs.random.uniform(0, 2), self.world.server.request, self._drop_leftovers)

    def _drop_leftovers(self):
        scheduler = self.world.server.scheduler
        for job in scheduler.jobs.droppable(self.program.options["user"], self.program.name):
            if not scheduler.jobs[job].is_accepting:
                scheduler.handle(events.DropUnjoined(job))


class GraphClient(Client):
    """Sends one job of a run, a few calls at a time."""

    def __init__(self, run):
        self.run, self.world, self.process = run, run.world, None
        self.nodes = []  # by position
        self.detach, self.waits = run.program.resumes, True
        self.job = self.context = None
        self.size, self.answered = 0, set()
        self.alive, self.requests_out = True, 0

    def start(self):
        random, program = self.run.graphs.random, self.run.program
        self.chunks = []
        while (left := len(self.nodes) - sum(self.chunks)) > 0:
            self.chunks.append(min(left, random.choice([1, 2, 20])))
        self.world.clients.append(self)
        if random.random() < (0.6 if program.resumes else 0.1):
            self.world.time.after(random.expovariate(1), lambda: self.end(has_died=True))
        python = PythonSpec(executable="python", version="3.12", detach=self.detach, has_futures=True)
        if program.resumes:
            python.resume, python.droppable = program.name, True
        self._submit("calls", program.options | {"python": python}, self._have_job)

    def _have_job(self, job):
        self.run.graphs.clients[job] = self
        super()._have_job(job)

    def _append(self, _=None):
        run = self.run
        if not (self.chunks and self.alive):
            self._end_if_done()
        elif any(client.alive and not client.job for client in run.clients):
            self.requests_out += 1
            self.world.time.after(0.05, self._after_a_pause)
        else:
            start, count = self.size, self.chunks[0]
            links = [link for at in range(start, start + count) if (link := run.link_of(self.nodes[at], at))]
            run.graphs.links.update({(self.job, link.position): link for link in links})
            for at, node in enumerate(self.nodes[start : start + count], start):
                if run.program.resumes and node not in run.joins:
                    run.program.submitted[run.keys[node]] = (self.job, at), run.origins[node]
            self._ask(lambda scheduler: self._add(scheduler, start, count, links), self._added)

    def _after_a_pause(self):
        self.requests_out -= 1
        self._append()

    def _added(self, _):
        self.size += self.chunks.pop(0)
        self.requests_out += 1
        self.world.time.after(self.run.graphs.random.choice([0, 0, 0.02, 0.4]), self._after_a_pause)

    def _add(self, scheduler, start, count, links):
        """The server's part: find the endings that the client does not bring, and give the calls to the core."""
        append = Append(self.job, start, [b"call"] * count, links=links)
        if not scheduler.jobs.accepts(append):
            raise TaskyardError("the job was given up")
        endings = {}
        for task in {each[1:] for link in links for each in link.inputs}:
            stored = None if scheduler.jobs.may_yet_end(task) else self.world.store.endings.get(task)
            if ending := self.run.heard.get(task) or stored:
                endings[task] = ending
            elif not task[0]:
                endings[task] = Ending(*task, State.FAILED, "its job was refused")
        scheduler.handle(events.AddCalls(append, endings))

    def hear(self, outcome):
        if outcome.job == self.job:
            for position in range(outcome.start, outcome.stop):
                self.run.heard.setdefault((self.job, position), self.world.store.ending_in(outcome, position))
        super().hear(outcome)

    def end(self, *, has_died=False):
        if self.alive:
            super().end(has_died=has_died)
            self.run.client_ended(has_died or bool(self.chunks))
