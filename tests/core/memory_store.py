"""What the core saves, kept in dicts. `test_faults` checks it against the real store, so that it cannot drift."""

import msgspec

from taskyard.model.records import Counters, JobRecord, Lessons, Snapshot
from taskyard.model.states import State, job_state


def _copy(record):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=type(record))


class MemoryStore:
    def __init__(self):
        self.plans, self.runs, self.needs, self.counts, self.open = {}, {}, {}, {}, set()
        self.lanes, self.workers, self.settings, self.counters = {}, {}, {}, Counters()
        self.recent_use, self.lessons = [], Lessons()
        self.members = {}

    def commit(self, changes):
        for job in changes.jobs:
            self.counts[job.id] = job.counts
            (self.open.add if job.open else self.open.discard)(job.id)
            if job.plan:
                self.plans[job.id] = _copy(job.plan)
            runs = self.runs.setdefault(job.id, {})
            for position, standing in job.runs:
                if standing:
                    runs[position] = standing
                else:
                    del runs[position]
        for need in changes.needs:
            self.needs.setdefault(need.job, {})[need.parent, need.kind, need.position] = _copy(need)
        for table, records in (
            (self.lanes, changes.lanes),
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
        self.lessons = _copy(changes.lessons) if changes.lessons else self.lessons
        self.counters = changes.counters or self.counters

    def job_record(self, job):
        needs = [_copy(need) for _, need in sorted(self.needs.get(job, {}).items())]
        return JobRecord(_copy(self.plans[job]), sorted(self.runs[job].items()), needs)

    def standing(self, job, position):
        return self.runs[job][max(start for start in self.runs[job] if start <= position)]

    def with_dependents(self, job):
        family = {job}
        for child, needs in sorted(self.needs.items()):
            if job_state(self.counts[child]) is not State.SUCCEEDED and any(key[0] in family for key in needs):
                family.add(child)
        return sorted(family)

    def snapshot(self):
        return Snapshot(
            jobs=[self.job_record(job) for job in sorted(self.open)],
            lanes=[_copy(lane) for _, lane in sorted(self.lanes.items())],
            workers=[_copy(worker) for _, worker in sorted(self.workers.items())],
            members=[_copy(member) for _, member in sorted(self.members.items())],
            settings=self.settings,
            counters=self.counters,
            recent_use=self.recent_use,
            lessons=self.lessons,
        )
