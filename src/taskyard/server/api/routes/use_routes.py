"""The API for what tasks really use."""

from taskyard.model.reporting.use import RunningPage, RunningQuery, RunningTask, UseHistory
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.store.views import queries, selection

operations = Operations()


@operations.add("GET", "/running", Rule.USER)
async def running(call: Call, query: RunningQuery) -> RunningPage:
    """The running commands, runners and replicas, each with what it uses beside what it was allocated."""
    listed, total = call.server.use.first(query.limit, query.job, query.worker, query.user)
    jobs = {task.holding.job for task in listed}
    names = await call.loop.query(lambda db: {job: queries.summary(db, job).name for job in jobs})
    views = [
        RunningTask(
            job=task.holding.job,
            index=task.index,
            name=names[task.holding.job],
            user=task.holding.user,
            queue=task.holding.queue,
            worker=task.holding.worker,
            kind=task.holding.kind,
            seconds=task.seconds,
            asked=task.holding.asked,
            usage=task.usage,
            so_far=task.so_far,
            gpus=list(task.holding.gpus),
            idle_gpus=list(task.idle_gpus),
            paused=task.key in task.holding.paused,
        )
        for task in listed
    ]
    return RunningPage(views, total - len(listed))


@operations.add("GET", "/jobs/{id}/usage", Rule.USER)
async def use_history(call: Call, id: str) -> UseHistory:
    """What a job's tasks have used together over time, beside what they were allocated."""
    job, _ = await call.loop.query(lambda db: selection.resolve_one(db, id, call.user))
    return await call.server.monitor.use_recorder.history(job)
