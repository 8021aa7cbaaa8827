"""The lists and names in the bodies of requests are accepted up to their limits, and refused just past them."""

import pytest

from taskyard.model.call_graph import MOST_RELEASES, Release, ResumeName
from taskyard.model.calls import MOST_JOBS_TO_RETIRE, RunnersOf
from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_RESUME_NAME_LENGTH
from taskyard.model.text import decode_json, encode_json


@pytest.mark.parametrize(
    ("kind", "field", "unit", "most"),
    [
        (Release, "starts", [0], MOST_RELEASES),
        (RunnersOf, "jobs", [1], MOST_JOBS_TO_RETIRE),
        (ResumeName, "name", "é", MAX_RESUME_NAME_LENGTH),
    ],
)
def test_a_field_just_past_its_limit_is_refused_by_name(kind, field, unit, most):
    assert getattr(decode_json(encode_json({field: unit * most}), kind), field) == unit * most
    with pytest.raises(BadInput, match=f"<= {most}.*{field}"):
        decode_json(encode_json({field: unit * (most + 1)}), kind)
