"""What the core saves, kept in dicts. `test_faults` checks it against the real store, so that it cannot drift."""

import msgspec

from taskyard.model.call_graph import Ending, GraphRecord
from taskyard.model.records import CalendarRecord, Counters, JobRecord, LearnedStats, Snapshot
from taskyard.model.states import State, job_state


def _copy(record):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=type(record))


class MemoryStore:
    def __init__(self):
        self.plans, self.runs, self.depends_on, self.counts, self.open = {}, {}, {}, {}, set()
        self.allocations, self.workers, self.settings, self.counters = {}, {}, {}, Counters()
        self.recent_use, self.learned_stats = [], LearnedStats()
        self.members, self.calendar = {}, CalendarRecord()
        self.links, self.values, self.needed_blobs, self.endings = {}, {}, {}, {}  # each by task
        self.blobs_of = {}  # by result

    @staticmethod
    def ending_in(outcome, position):
        values = outcome.values or [b""]
        value = values[position - outcome.start if len(values) > 1 else 0]
        return Ending(outcome.job, position, outcome.state, outcome.detail, value, outcome.blobs)

    def _commit_calls(self, changes):
        for outcome in changes.outcomes:
            for position in range(outcome.start, outcome.stop):
                ending = self.endings[outcome.job, position] = self.ending_in(outcome, position)
                self.blobs_of[ending.value] = ending.blobs
        if discarded := {job.id for job in changes.jobs if job.discard_values}:
            self.endings = {task: ending for task, ending in self.endings.items() if task[0] not in discarded}
        if graph := changes.graph:
            self.links |= {(job, link.position): _copy(link) for job, link in graph.links}
            self.values = {task: value for task, value in (self.values | graph.values).items() if value is not None}
            for task, blob in graph.needed_blobs:
                self.needed_blobs.setdefault(task, set()).add(blob)
            for task in ((job, position) for job, start, stop in graph.unlinked for position in range(start, stop)):
                self.links.pop(task, None)
                self.needed_blobs.pop(task, None)

    def commit(self, changes):
        self._commit_calls(changes)
        for job in changes.jobs:
            self.counts[job.id] = job.counts
            (self.open.add if job.open else self.open.discard)(job.id)
            if job.config:
                self.plans[job.id] = _copy(job.config)
            runs = self.runs.setdefault(job.id, {})
            for position, status in job.runs:
                if status:
                    runs[position] = status
                else:
                    del runs[position]
        for dependency in changes.depends_on:
            self.depends_on.setdefault(dependency.job, {})[dependency.parent, dependency.kind, dependency.position] = (
                _copy(dependency)
            )
        for table, records in (
            (self.allocations, changes.allocations),
            (self.workers, changes.workers),
            (self.members, changes.members),
        ):
            for name, record in records.items():
                if record:
                    table[name] = _copy(record)
                else:
                    table.pop(name, None)
        self.settings = self.settings if changes.settings is None else changes.settings
        self.recent_use = self.recent_use if changes.recent_use is None else changes.recent_use
        self.learned_stats = _copy(changes.learned_stats) if changes.learned_stats else self.learned_stats
        self.calendar = _copy(changes.calendar) if changes.calendar else self.calendar
        self.counters = changes.counters or self.counters

    def job_record(self, job):
        depends_on = [_copy(dependency) for _, dependency in sorted(self.depends_on.get(job, {}).items())]
        return JobRecord(_copy(self.plans[job]), sorted(self.runs[job].items()), depends_on)

    def status(self, job, position):
        return self.runs[job][max(start for start in self.runs[job] if start <= position)]

    def with_dependents(self, job):
        family = {job}
        for child, depends_on in sorted(self.depends_on.items()):
            if job_state(self.counts[child]) is not State.SUCCEEDED and any(key[0] in family for key in depends_on):
                family.add(child)
        return sorted(family)

    def snapshot(self):
        return Snapshot(
            jobs=[self.job_record(job) for job in sorted(self.open)],
            allocations=[_copy(allocation) for _, allocation in sorted(self.allocations.items())],
            workers=[_copy(worker) for _, worker in sorted(self.workers.items())],
            members=[_copy(member) for _, member in sorted(self.members.items())],
            settings=self.settings,
            counters=self.counters,
            calendar=self.calendar,
            recent_use=self.recent_use,
            learned_stats=self.learned_stats,
            graph=GraphRecord(
                [(task[0], _copy(link)) for task, link in sorted(self.links.items())], sorted(self.values)
            ),
        )
