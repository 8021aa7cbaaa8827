"""Traces to try, and simulations in this process, which is far quicker than the command line."""

import json
from random import Random

from taskyard.simulate import study

PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,creation_time,deletion_time,scheduled_time\n"
NODES = "sn,cpu_milli,memory_mib,gpu,model\n"


def swf_row(at, seconds, width, limit=-1, user=1, *, number=1, wait=-1, allocated=-1, status=1):
    return f"{number} {at} {wait} {seconds} {allocated} -1 -1 {width} {limit} -1 {status} {user} 1 -1 -1 -1 -1 -1\n"


def swf(processors, *rows):
    return f"; MaxProcs: {processors}\n" + "".join(row if isinstance(row, str) else swf_row(*row) for row in rows)


def busy_log(seed, count=300):
    """For 16 processors: when each job comes, its run time, width, limit and user."""
    random, at, rows = Random(seed), 0, []
    for _ in range(count):
        at += random.choice([0, 5, 50, 400])
        seconds = random.choice([3, 40, 300, 900]) + random.randrange(60)
        rows.append((at, seconds, random.choice([1, 1, 2, 5, 8, 16]), seconds * random.choice([1, 2, 9]), at % 7))
    return rows


def history(workers, *jobs, settings=None):
    """A job's `tasks` are given as their run times."""
    lines = [{"taskyard_history": 1, "workers": workers, "settings": settings or {}}]
    for number, job in enumerate(jobs, 1):
        lines.append({"id": number, "user": "ann", "submitted_at": 0} | job | {"tasks": [[0, s] for s in job["tasks"]]})
    return "".join(f"{json.dumps(line)}\n" for line in lines)


class Lab:
    def __init__(self, folder):
        self.dir = folder

    def file(self, name, content):
        (self.dir / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(self.dir / name)

    def study(self, trace, cluster=None, *, compare=None, seed=0, fill=None, settings=None, **more):
        paths = self.file("trace", trace), None if cluster is None else self.file("cluster", cluster)
        return study.conduct(
            study.Question(*paths, (settings or {}) | more, compare or {}, seed, fill), lambda *_: None
        )

    def figures(self, *arguments, **options):
        return self.study(*arguments, **options).runs[0].as_json()

    def starts(self, *arguments, **options):
        """Of every attempt, by job and position."""
        stints = self.study(*arguments, **options).runs[0].outcome.stints
        return [stint.began for stint in sorted(stints, key=lambda stint: (stint.job, stint.position))]
