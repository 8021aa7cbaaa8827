"""Open contexts and jobs of calls on a `Desk`."""

from hashlib import sha256

from taskyard.core.kinds import calls, contexts, replicas
from taskyard.core.lifecycle import submission
from taskyard.model.command import spec as specs
from taskyard.model.command import spec_checks
from taskyard.model.command.python_spec import PythonSpec, ReplicaSpec
from taskyard.model.command.spec import JobSpec
from taskyard.model.messages import wire
from taskyard.model.states import Cause


def _config(options, **python):
    spec = JobSpec(python=PythonSpec(executable="python", version="3.12", **python), **options)
    spec_checks.check(spec)
    return specs.job_config_of(spec, "ann")


def open_context(desk, max_replicas=None, keep="10m", **options):
    key = sha256(str(desk.cluster.last_job).encode()).hexdigest()
    replicas = ReplicaSpec(key=key, load=key, max_replicas=max_replicas, keep=keep)
    return desk.do(submission.submit, _config(options, replicas=replicas)).id


def call(desk, count=1, context=None, parent=None, detach=False, **options):
    """A new job of calls, which stays open. `parent` is the job whose first task submits it."""
    config = _config(options, context=context, detach=detach)
    config.calls.parent = parent and (parent, 0)
    job = desk.do(submission.submit, config).id
    call_again(desk, job, count)
    return job


def call_again(desk, job, count=1):
    desk.do(calls.grow, desk.cluster.jobs[job], count)


def close(desk, job):
    desk.do(calls.close, desk.cluster.jobs[job])


def deploy(desk, context, count, detach=False):
    desk.do(lambda cluster: contexts.kind_of(cluster.jobs[context]).deploy(count, detach=detach))
    desk.start(context)


def warm(desk, context, count=1, **options):
    """Leave replicas loaded and idle. Returns the job of the calls that did it."""
    job = call(desk, count, context, **options)
    desk.start()
    desk.finish_all(job)
    return job


def holders(desk, context):
    return sorted(each.allocation.worker.name for each in replicas.live(desk.cluster, desk.cluster.jobs[context]))


def obey(desk):
    """End the replicas that were told to retire, and return why they were."""
    sent, desk.sent = desk.sent, []
    orders = [(name, each) for name, each in sent if isinstance(each, wire.Recall) and each.cause is Cause.RETIRED]
    for name, order in orders:
        desk.report(name, ended=[wire.Ended((order.assignment, order.spans[0][0]), Cause.RETIRED, 0.0, desk.now)])
    return [order.detail for _, order in orders]
