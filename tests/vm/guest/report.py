"""Wait for the server and for the jobs of the load, then print a line of JSON for each job. It starts no server."""

import json
import time

import work

import taskyard

_PATIENCE_SECONDS = 300

client = taskyard.Client(start=False)


def wait_for_server():
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return client.status()
        except taskyard.Unavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def outputs(view):
    """Return the digest of each succeeded task, by its index."""
    job = taskyard.Job(client, view.id)
    if work.kind_of(view.name) == "calls":
        return dict(enumerate(map(work.digest, job.results()))) if view.state == "succeeded" else {}
    succeeded = {task.index: job.task(task.index) for task in view.tasks if task.state == "succeeded"}
    return {index: work.digest(task.logs(), task.logs("stderr")) for index, task in succeeded.items()}


def main():
    wait_for_server()
    jobs = [job.id for job in client.jobs(all=True) if work.kind_of(job.name) in work.TASKS]
    if jobs:
        client.wait(jobs, _PATIENCE_SECONDS)
    for view in map(client.show, jobs):
        facts = {"id": view.id, "name": view.name, "state": view.state, "ended_at": view.ended_at}
        reruns = sum(len(task.attempts) > 1 for task in view.tasks)
        print(json.dumps(facts | {"reruns": reruns, "outputs": list(outputs(view).items())}))


if __name__ == "__main__":
    main()
