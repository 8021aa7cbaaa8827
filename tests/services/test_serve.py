"""`Client.serve`: a function and a context behind HTTP."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import taskyard
from taskyard.model.errors import BadInput
from tests.services.visiting import ask_once, forward

SCRIPT = """
import numpy, taskyard

@taskyard.context(mem="500M", max_replicas=2)
def scale(factor):
    print("loading")
    return numpy.float32(factor)

def multiply(factor, request):
    return {"product": numpy.array(request["numbers"]) * factor}

async def with_batch_size(factor, requests):
    return [[int(each * factor), len(requests)] for each in requests]

client = taskyard.Client()
client.serve(multiply, scale(2), name="one", cpus=0.5)
client.serve(with_batch_size, scale(3), name="many", cpus=0.5, replicas=1, batch=4, batch_wait="1h")
try:
    client.serve(multiply, scale("no number"), name="broken")
except taskyard.TaskyardError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_function_answers_json_after_its_script_has_ended(yard):
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=yard.env, cwd=yard.dir, capture_output=True, text=True)
    assert "service broken did not start" in done.stdout and "could not convert string" in done.stdout, done.stderr
    many, one = yard.client.services()
    assert (one.min_replicas, one.max_replicas, yard.client.show(one.id).spec.mem) == (1, 2, "500M")

    port = forward(yard, "one")
    assert ask_once(port, body='{"numbers": [1, 2]}') == {"product": [2, 4]}
    assert ask_once(port, body="{}", status=500) == {"error": "KeyError: 'numbers'"}
    assert "not JSON" in ask_once(port, body="{", status=400)["error"]
    assert "POST" in ask_once(port, status=405)["error"]
    assert yard.client.job(one.id).logs() == b"loading\n"

    port = forward(yard, many.name)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: ask_once(port, body=str(n)), range(4))) == [[0, 4], [3, 4], [6, 4], [9, 4]]
        requests = {1: 200, 2: 200, None: 500, 3: 200}
        answers = pool.map(lambda n: ask_once(port, body=json.dumps(n), status=requests[n]), requests)
        assert [each for each in answers if isinstance(each, list)] == [[3, 1], [6, 1], [9, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "12"}, "cannot name a service"),
        ({"replicas": "3-1"}, "--replicas"),
        ({"replicas": "0-3"}, "past the context's max_replicas"),
        ({"batch": 0}, "batch: 0 is out of range"),
        ({"health": "healthz"}, "is not a path"),
        ({"per_replica": 0}, "--per-replica"),
        ({"keep": "soon"}, "--keep"),
        ({"users": "a b"}, "cannot name a user"),
        ({"retries": 2}, "retries does not apply to a service"),
        ({"colour": "red"}, "unknown field"),
    ],
)
def test_bad_options_are_refused_before_any_server_is_asked(rig, options, message):
    with pytest.raises(BadInput, match=message):
        rig.client.serve(max, taskyard.context(max_replicas=2)(int)(), **{"name": "model"} | options)


BY_COLUMN = """
import taskyard

def by_column(context, requests):
    return {"label": requests, "score": requests}

taskyard.Client().serve(by_column, taskyard.context(int)(), name="columns", replicas=1, batch=2, batch_wait="1h")
"""


def test_the_keys_of_a_dict_are_not_taken_for_the_answers_to_a_batch(yard):
    subprocess.run([sys.executable, "-c", BY_COLUMN], env=yard.env, cwd=yard.dir, check=True)
    port = forward(yard, "columns")
    with ThreadPoolExecutor(2) as pool:
        for answer in pool.map(lambda body: ask_once(port, body=body, status=500), "12"):
            assert "returned a dict for a batch" in answer["error"]
