import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import taskyard
from taskyard.model.configuration.pool_settings import Pool
from taskyard.pools.provider import EngineRefusal
from taskyard.pools.ray import Ray
from tests.engines import guides, scenes
from tests.engines.ray import running_ray
from tests.engines.scenes import clear, launch, new_site, seen, slowly
from tests.notebook import notebook
from tests.rig import needs
from tests.test_docs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def model_files():
    command = [sys.executable, "-c", "import embed; print(*embed.download(), sep='\\n')"]
    return subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True).stdout.splitlines()


@pytest.fixture(scope="module")
def _cluster(model_files):
    """The model comes first, since Ray's network has no way out."""
    with running_ray() as ray:
        yield ray


@pytest.fixture
def ray(_cluster, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(_cluster.token_file))
    yield _cluster
    for job in _cluster.jobs():
        _cluster.api("POST", f"jobs/{job['submission_id']}/stop")
    slowly(lambda: all(job["end_time"] for job in _cluster.jobs()), "Ray to be idle")
    _cluster.earlier.update(job["submission_id"] for job in _cluster.jobs())


def test_a_pool_grows_heals_outlasts_its_server_and_shrinks(ray, rig):
    scenes.configure(rig, ray, provider="ray", address=ray.address)
    scenes.whole_lifetime(rig, lambda: len(ray.jobs()))


def test_the_guides_notebook_loads_its_model_once_for_each_replica(ray, rig, model_files):
    needs(model_files, "the model from Hugging Face")
    import numpy

    from examples import embed

    cached = f'env_vars = {{ HF_HUB_OFFLINE = "1", HF_HUB_CACHE = "{Path(model_files[0]).parents[3]}" }}'
    here = {"http://head:8265": ray.address, "\npip = [": f"\n{cached}\npip = ["}
    here["\nmax = 2"] = '\nmax = 2\nidle_timeout = "1h"'  # both are counted at the end, however little one has to do
    make_pool, remove_pool = guides.fitted("ray-notebook", "sh", here)
    load, infer, ask = guides.fitted("ray-notebook", "python")
    texts = [*embed.docstrings(200), "Remove a directory and all that it holds."]
    (rig.dir / "texts.txt").write_text("\n".join(texts))
    rig.env |= ray.env

    guides.run(rig, make_pool)
    with notebook(rig, seconds=300) as run:
        for cell in (load, infer, load, f"# edited\n{infer}"):
            run(cell)
        assert run(ask) == f"{texts[-1]}\n"

        def replicas():
            (context,) = rig.client.contexts()
            return context.replicas

        slowly(lambda: all(each.state != "loading" for each in replicas()), "the replicas to load")
        printed = b"".join(rig.client.job(job.id).logs() for job in rig.client.jobs())
        assert printed.count(b"loading") == len(replicas()) <= len(ray.jobs()) == 2
        assert "load('Xenova" in guides.run(rig, remove_pool)
    vectors = numpy.load(rig.dir / "vectors.npy")[-50:]
    plain = embed.embed(embed.load(*model_files), texts[-50:])
    numpy.testing.assert_allclose(vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True), plain, atol=1e-5)
    slowly(lambda: not ray.jobs(), "Ray to have no job left")


@pytest.mark.parametrize("how", ["its job is stopped", "its actor dies"])
def test_tasks_end_with_the_job_and_run_again(ray, rig, how):
    scenes.configure(rig, ray, provider="ray", address=ray.address)
    rig.client.config({"kill_grace": "4s"})  # longer than Ray would wait by itself
    job, pids = scenes.stubborn_task(rig)
    if how == "its job is stopped":
        ray.api("POST", f"jobs/{ray.jobs()[0]['submission_id']}/stop").raise_for_status()
    else:
        actor = psutil.Process(rig.worker().pid).parent().parent()
        assert "JobSupervisor" in actor.cmdline()[0]
        actor.kill()
    scenes.runs_again(rig, pids)
    scenes.finish(rig, job)


def test_a_worker_has_what_ray_gave_it_and_the_copy_that_the_server_sent(ray, rig):
    runtime_env = '{"env_vars": {"GREETING": "hello"}}'
    sizes = {"gpus": 1, "cpus": 0.5, "mem": "200M", "min": 1}
    scenes.configure(rig, ray, provider="ray", address=ray.address, runtime_env=runtime_env, **sizes)
    job = rig.client.submit(shell="echo $GREETING $CUDA_VISIBLE_DEVICES; which taskyard; env", gpus=1, cpus=0.5)
    slowly(lambda: job.state == "succeeded", "the job")
    greeting, command, *environment = rig.cli("logs", job.id).stdout.splitlines()
    assert greeting == f"hello {rig.worker().gpus[0].id}"
    assert len(rig.worker().gpus) == 1
    assert command.startswith(str(ray.dir))
    assert ray.jobs()[0]["metadata"]["taskyard_join"] not in "".join(environment)
    (actor,) = ray.api("GET", "v0/actors?detail=1&filter_keys=state&filter_predicates==&filter_values=ALIVE").json()[
        "data"
    ]["result"]["result"]
    assert actor["required_resources"] == {"CPU": 0.5, "GPU": 1, "memory": 200 * 2**20}
    with taskyard.Executor(client=rig.client, cpus=0.5) as executor:
        python, package = executor.submit(eval, "__import__('sys').prefix, __import__('taskyard').__file__").result()
    assert python != sys.prefix
    assert package.startswith(str(ray.dir))


def test_a_runtime_env_that_ray_refuses_shows_in_its_words(ray, rig):
    scenes.configure(rig, ray, provider="ray", address=ray.address, runtime_env='{"working_dir": "/no/such/folder"}')
    scenes.shows(rig, rig.submit(["true"]), "/no/such/folder is not a valid path")
    assert "File" not in rig.client.pools()[0].last_error


def test_a_worker_is_asked_for_once_and_waits_for_resources(ray, tmp_path):
    provider = Ray(new_site(tmp_path), Pool(address=f"{ray.address}/"))
    provider.start(launch("first", cpus=2000))
    seen(provider, "first", "running")
    for _ in range(2):
        provider.start(launch("second"))
    assert len(ray.jobs()) == 2
    seen(provider, "second", "pending", "waiting for resources")
    assert Ray(new_site(tmp_path), Pool(address=ray.address)).workers() == []
    clear(provider)
    time.sleep(2)  # in which Ray's monitor would bring back a job that was deleted too early
    assert ray.jobs() == []


def test_a_worker_that_cannot_start_says_why(ray, tmp_path):
    scenes.a_worker_that_cannot_start_says_why(Ray(new_site(tmp_path), Pool(address=ray.address)))


def test_the_token_is_read_as_people_save_it(ray, tmp_path, monkeypatch):
    provider, path = Ray(new_site(tmp_path), Pool(address=ray.address)), tmp_path / "token"
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(path))
    with pytest.raises(EngineRefusal, match=f"Ray wants a token .* in {path}"):
        provider.workers()
    path.write_text("wrong")
    with pytest.raises(EngineRefusal, match="403: Forbidden: Invalid authentication token"):
        provider.workers()
    path.write_text(f"\ufeff{ray.token_file.read_text()}\r\n")
    assert provider.workers() == []


@pytest.mark.parametrize(
    ("address", "words"),
    [("http://127.0.0.1:9", "cannot reach Ray at http://127.0.0.1:9"), ("http://127.0.0.1:8265/x", "answered 404")],
)
def test_a_listing_that_fails_is_not_an_empty_one(ray, tmp_path, address, words):
    with pytest.raises(EngineRefusal, match=words):
        Ray(new_site(tmp_path), Pool(address=address)).workers()
