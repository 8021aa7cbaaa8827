"""The API for submitting a job again."""

from taskyard.model import api
from taskyard.model.command.items import SubmissionQuery
from taskyard.model.errors import BadInput, Forbidden
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.store.database import Connection
from taskyard.store.views import queries, selection, submissions

operations = Operations()


@operations.add("GET", "/jobs/{id}/submission", Rule.JOB_OWNER)
async def submission(call: Call, id: str, query: SubmissionQuery) -> api.Submission:
    """The body of `POST /jobs` that submits one's own job again, with its items and its environment.

    With `items=false` the list of lines or rows is empty, and `GET /jobs/{id}/items` has them.
    """

    def read(db: Connection) -> api.Submission:
        job, span = selection.resolve_one(db, id, call.user)
        if span:
            raise BadInput("a job is resubmitted as a whole. To run one task again, use `taskyard retry` or `requeue`.")
        if (owner := queries.summary(db, job).user) != call.user:
            raise Forbidden(
                f"job {job} belongs to {owner}, and a new job would run as you. Use `taskyard requeue {job}`."
            )
        selection.check_not_pruned(db, job)
        return submissions.submission_of(db, job, with_items=query.items)

    return await call.loop.query(read)
