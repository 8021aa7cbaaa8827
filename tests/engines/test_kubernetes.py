import json
import os
import signal
from datetime import timedelta

import httpx
import pytest

from taskyard.model.configuration.pool_settings import Pool
from taskyard.pools import kubernetes
from taskyard.pools.kubernetes import Kubernetes
from taskyard.pools.provider import EngineRefusal
from tests.engines import scenes
from tests.engines.kubelet import IMAGE
from tests.engines.kubernetes import running_kubernetes
from tests.engines.scenes import clear, launch, new_site, seen, slowly
from tests.rig import is_alive, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def _cluster():
    with running_kubernetes() as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", _cluster.env["KUBECONFIG"])
    yield _cluster
    for kind in ("resourcequotas", "pods"):
        _cluster.api("DELETE", kind)
    slowly(lambda: not held(_cluster), "the namespace to be empty")


def held(cluster):
    return len(cluster.items("pods")) + len(cluster.items("secrets"))


def set_quota(cluster, hard):
    cluster.api("POST", "resourcequotas", {"metadata": {"name": "little"}, "spec": {"hard": hard}})
    slowly(lambda: cluster.items("resourcequotas")[0]["status"].get("used"), "the quota to count")


def test_a_pool_grows_heals_outlasts_its_server_and_shrinks(cluster, rig):
    scenes.configure(rig, cluster, provider="kubernetes", image=IMAGE)
    scenes.whole_lifetime(rig, lambda: held(cluster))


def test_a_quota_shows_in_kubernetes_words_until_it_is_lifted(cluster, rig):
    set_quota(cluster, {"requests.cpu": "500m"})
    scenes.configure(rig, cluster, provider="kubernetes", image=IMAGE, namespace="yard")
    job = rig.submit(["true"])
    scenes.shows(rig, job, "exceeded quota: little")
    cluster.api("DELETE", "resourcequotas")
    slowly(lambda: job.state == "succeeded", "the job")


def test_a_task_whose_pod_is_deleted_runs_again(cluster, rig):
    scenes.configure(rig, cluster, provider="kubernetes", image=IMAGE)
    job, pids = scenes.stubborn_task(rig)
    cluster.api("DELETE", "pods")
    scenes.runs_again(rig, pids)
    scenes.finish(rig, job)


def test_a_task_does_not_run_again_while_its_node_may_only_be_cut_off(cluster, rig):
    scenes.configure(rig, cluster, provider="kubernetes", image=IMAGE, max=1)
    rig.client.config({"unreachable_after": "2s"})
    job, pids = scenes.stubborn_task(rig)
    first = rig.worker()
    os.kill(agent := rig.agent_pid(first.pid), signal.SIGSTOP)
    cluster.api("DELETE", f"pods/{cluster.items('pods')[0]['metadata']['name']}?gracePeriodSeconds=0")
    other = rig.submit(["true"])
    slowly(lambda: other.state == "succeeded" or len(rig.lines("pids")) > 1, "another worker")
    assert len(rig.lines("pids")) == 1 and all(map(is_alive, pids))
    assert f"taskyard forget {first.name}" in rig.client.pools()[0].last_error
    (rig.dir / "go").touch()  # first, since a worker that hears of its Pod's deletion stops its tasks
    until(lambda: not any(map(is_alive, pids)), "the task to end")
    os.kill(agent, signal.SIGCONT)
    rig.wait_for(job, "succeeded")
    assert len(rig.lines("pids")) == 1


def test_a_pod_that_the_control_plane_fails_without_its_kubelet_is_lost():
    pod = {"metadata": {"name": "p", "annotations": {"taskyard/worker": "w"}}, "spec": {"containers": [{"name": "c"}]}}

    def state(container):
        status = {"phase": "Failed", "containerStatuses": [{"name": "c", "state": container}]}
        return kubernetes._describe_worker(pod | {"status": status}).state

    assert (state({"running": {}}), state({"terminated": {"exitCode": 1}})) == ("lost", "ended")


def test_a_pod_has_shared_memory_and_headroom_and_is_not_evicted_to_save_a_node(cluster, tmp_path):
    Kubernetes(new_site(tmp_path), Pool(image="misspelt")).start(launch("w", mem_bytes=2**30))
    (pod,) = cluster.items("pods")
    (worker,), (volume,) = pod["spec"]["containers"], pod["spec"]["volumes"]
    assert worker["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]
    assert volume["emptyDir"] == {"medium": "Memory"}
    assert f"--mem={2**30}B" in worker["args"] and int(worker["resources"]["limits"]["memory"]) > 2**30
    assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    assert "securityContext" not in worker  # so an image may run as root


def test_a_restricted_namespace_takes_the_pod(cluster, tmp_path):
    def enforce(level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        cluster.api("PATCH", "/api/v1/namespaces/yard", {"metadata": {"labels": labels}})

    def is_enforced():
        plain = {"metadata": {"name": "plain"}, "spec": {"containers": [{"name": "c", "image": "none"}]}}
        try:
            cluster.api("POST", "pods?dryRun=All", plain)
        except httpx.HTTPStatusError:
            return True
        return False

    enforce("restricted")
    try:
        slowly(is_enforced, "the namespace to be restricted")
        Kubernetes(new_site(tmp_path), Pool(image="misspelt")).start(launch("w"))
    finally:
        enforce(None)
        slowly(lambda: not is_enforced(), "the namespace to be open")
    assert cluster.items("pods")[0]["spec"]["containers"][0]["securityContext"]["runAsNonRoot"]


@pytest.mark.timeout(60)
def test_a_credential_plugin_works_and_one_that_hangs_is_given_up(cluster, tmp_path, monkeypatch):
    config = json.loads((cluster.dir / "server.kubeconfig").read_text())
    answer = json.dumps({"status": config["users"][0]["user"]})
    script = f"[ -e {tmp_path}/logged-in ] || sleep 100; echo '{answer}'"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "sh", "args": ["-c", script]}
    config["users"][0]["user"] = {"exec": plugin}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    provider = Kubernetes(new_site(tmp_path), Pool())
    with monkeypatch.context() as patch, pytest.raises(EngineRefusal, match="credential plugin did not answer"):
        patch.setattr(kubernetes, "PLUGIN_PATIENCE_SECONDS", 1, raising=False)
        provider.workers()
    (tmp_path / "logged-in").touch()
    assert provider.workers() == []


def test_a_worker_is_asked_for_once_with_its_size_and_the_template(cluster, tmp_path):
    template = {
        "metadata": {"labels": {"team": "vision"}},
        "spec": {
            "restartPolicy": "Always",
            "tolerations": [{"key": "gpu", "operator": "Exists"}],
            "containers": [{"image": "theirs", "resources": {"limits": {"cpu": 2}}, "env": [{"name": "A"}]}],
        },
    }
    provider = Kubernetes(new_site(tmp_path, pool="-odd-"), Pool(pod_template=template))
    for _ in range(2):
        provider.start(launch("W" * 200, cpus=1500, mem_bytes=2**30, gpus=2))
    seen(provider, "W" * 200, "pending", "1 Insufficient nvidia.com/gpu")
    (pod,), (secret,) = cluster.items("pods"), cluster.items("secrets")
    (worker,) = pod["spec"]["containers"]
    assert worker["resources"] == {
        "requests": {"cpu": "1500m", "memory": "1342177280", "nvidia.com/gpu": "2"},
        "limits": {"cpu": "2", "memory": "1342177280", "nvidia.com/gpu": "2"},
    }
    assert (worker["image"], worker["env"][0], pod["spec"]["restartPolicy"]) == ("theirs", {"name": "A"}, "Never")
    assert (pod["metadata"]["labels"]["team"], pod["spec"]["tolerations"][0]["key"]) == ("vision", "gpu")
    assert scenes.NOWHERE not in json.dumps(pod)
    assert secret["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"]
    assert Kubernetes(new_site(tmp_path, pool="-odd-"), Pool()).workers() == []


def test_a_worker_that_cannot_start_says_why(cluster, tmp_path):
    scenes.a_worker_that_cannot_start_says_why(Kubernetes(new_site(tmp_path), Pool(image=IMAGE)))


def test_a_listing_goes_through_every_page(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "PAGE_SIZE", 2)
    provider = Kubernetes(new_site(tmp_path), Pool(image="misspelt"))
    for name in "abcde":
        provider.start(launch(name, cpus=100))
    assert sorted(worker.name for worker in provider.workers()) == list("abcde")
    seen(provider, "a", "pending", 'ImagePullBackOff: Back-off pulling image "misspelt"')
    clear(provider)


def test_a_pod_whose_secret_is_refused_is_taken_back(cluster, tmp_path):
    set_quota(cluster, {"secrets": "0"})
    with pytest.raises(EngineRefusal, match=r"secrets .* exceeded quota"):
        Kubernetes(new_site(tmp_path), Pool(image=IMAGE)).start(launch("w"))
    slowly(lambda: not held(cluster), "the Pod to go")


def test_a_pod_that_was_left_without_its_secret_ends(cluster, tmp_path, monkeypatch):
    template = {"spec": {"schedulingGates": [{"name": "test"}]}}
    provider = Kubernetes(new_site(tmp_path), Pool(image=IMAGE, pod_template=template))
    provider.start(launch("w"))
    cluster.api("DELETE", "secrets")
    cluster.api("PATCH", f"pods/{cluster.items('pods')[0]['metadata']['name']}", {"spec": {"schedulingGates": None}})
    seen(provider, "w", "pending", "not found")
    monkeypatch.setattr(kubernetes, "SECRET_PATIENCE", timedelta(0))
    seen(provider, "w", "ended", "not found")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"namespace": "default"}, 'cannot create resource "pods" .* in the namespace "default"'),
        ({"pod_template": {"spec": {"nodeselector": {}}}}, "has spec.nodeselector, which a Pod has not"),
        ({"pod_template": {"spec": {"tolerations": "all"}}}, r"Expected `array \| null`, got `str`"),
        ({"pod_template": {"spec": []}}, "is not a Pod"),
        ({"pod_template": {"spec": {}}, "image": None}, r"containers\[0\].image: Required value"),
    ],
)
def test_a_refusal_leaves_nothing(cluster, tmp_path, settings, words):
    with pytest.raises(EngineRefusal, match=words):
        Kubernetes(new_site(tmp_path), Pool(**{"image": IMAGE} | settings)).start(launch("w"))
    assert not held(cluster)


def test_a_kubeconfig_can_be_mended_without_a_restart(cluster, tmp_path, monkeypatch):
    provider, path = Kubernetes(new_site(tmp_path), Pool()), tmp_path / "kubeconfig"
    good = (cluster.dir / "server.kubeconfig").read_text()
    monkeypatch.setenv("KUBECONFIG", str(path))
    with pytest.raises(EngineRefusal, match=f"{path} not found"):
        provider.workers()
    path.write_text(good.replace(":6443", ":9"))
    with pytest.raises(EngineRefusal, match="Connection refused"):
        provider.workers()
    path.write_text(good)
    assert provider.workers() == []
