"""The examples, run as a user would run them, against the same work done in one plain process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig import needs, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(rig, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=rig.dir, env=rig.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def two_workers(rig):
    rig.start(worker=False, max_memory_percent=100)
    for name in "ab":
        rig.add_worker(name, "--cpus", 1, "--mem", "4G", "--gpus", "none")
    return rig


def test_the_grid_search_runs_on_the_workers_and_finds_what_one_process_finds(two_workers):
    from examples import grid_search

    printed = run(two_workers, EXAMPLES / "grid_search.py")

    plain = grid_search.new_search().fit(*grid_search.load_digits(return_X_y=True))
    assert printed == f"best of 9: {plain.best_params_}, accuracy {plain.best_score_:.4f}\n"
    (job,) = two_workers.client.jobs()
    tasks = two_workers.client.show(job.id).tasks
    assert {task.state for task in tasks} == {"succeeded"}
    assert {attempt.worker for task in tasks for attempt in task.attempts} == {"a", "b"}


def test_the_embedding_gives_the_vectors_of_one_process_and_loads_once_for_each_replica(two_workers):
    import numpy

    fetch = subprocess.run([sys.executable, "-c", "import embed; embed.download()"], cwd=EXAMPLES, capture_output=True)
    needs(fetch.returncode == 0, f"the model from Hugging Face ({fetch.stderr.splitlines()[-1:]})")

    printed = run(two_workers, EXAMPLES / "embed.py", "vectors.npy")

    # This comes first, since a context that nothing uses is closed after a while.
    client = two_workers.client
    (context,) = client.contexts()
    replicas = client.show(context.id).tasks
    assert [[attempt.worker for attempt in task.attempts] for task in replicas] in ([["a"], ["b"]], [["b"], ["a"]])
    until(lambda: all(client.job(context.id).task(task.index).logs() for task in replicas), "the replicas' output")
    assert b"".join(client.job(job.id).logs() for job in client.jobs()) == b"loading the model\n" * 2

    from examples import embed

    model, texts = embed.load(*embed.download()), embed.docstrings(3000)
    vectors = numpy.load(two_workers.dir / "vectors.npy")
    assert vectors.shape == (3000, 384)
    for at in (0, 1400, 2900):
        numpy.testing.assert_allclose(vectors[at : at + 100], embed.embed(model, texts[at : at + 100]), atol=1e-5)
    assert re.findall(r"worker (\w+) ran", printed) == ["a", "b"]
    assert "loading" not in printed
    assert "directory" in printed.splitlines()[-1]
