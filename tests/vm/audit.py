"""Compare what the guest's server promised before a power cut with what it has afterwards."""

from dataclasses import dataclass, field

from tests.vm.guest import work


@dataclass
class Promises:
    """What clients in the guest were told. It is kept on the host, where no cut can reach it."""

    names: dict[int, str] = field(default_factory=dict)  # of the acknowledged jobs, by id
    ends: dict[int, float] = field(default_factory=dict)  # when the jobs that were seen to succeed had ended

    def note(self, event):
        if "acknowledged" in event:
            job = event["acknowledged"]
            assert job not in self.names, f"the id {job} was given to both {self.names[job]} and {event['name']}"
            self.names[job] = event["name"]
        else:
            self.ends[event["succeeded"]] = event["ended_at"]


def missing_jobs(promises, jobs):
    """Return the ids of the acknowledged jobs that are gone. `jobs` are the records of guest/report.py."""
    names = {job["id"]: job["name"] for job in jobs}
    return [job for job, name in promises.names.items() if names.get(job) != name]


def audit(promises, jobs):
    """Return a sentence for each broken promise."""
    problems = [f"job {job} was acknowledged, and is missing" for job in missing_jobs(promises, jobs)]
    for job in jobs:
        problems += [f"job {job['id']} ({job['name']}) {problem}" for problem in _problems_of(job, promises)]
    return problems


def _problems_of(job, promises):
    name, outputs = job["name"], dict(job["outputs"])
    for index, found in outputs.items():
        if found != (wanted := work.expected(name, index)):
            yield f"has {found} as the output of task {index}, and should have {wanted}"
    if job["id"] in promises.ends and job["ended_at"] != promises.ends[job["id"]]:
        yield "was seen to succeed, and has lost that result or run again"
    # Only some calls of a job may have been stored if the cut came before its acknowledgement.
    if job["id"] in promises.names or work.kind_of(name) != "calls":
        if job["state"] != "succeeded":
            yield f"is {job['state']}"
        elif len(outputs) != (count := work.TASKS[work.kind_of(name)]):
            yield f"has {len(outputs)} of its {count} tasks"
