"""One Pod for each worker. The Pod owns the Secret with its join string, so Kubernetes deletes the two together."""

import copy
import hashlib
import logging
import re
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Any

import msgspec
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.models.meta_v1 import ObjectMeta, OwnerReference
from lightkube.resources.core_v1 import Pod, Secret

from taskyard.model.configuration.pool_settings import Pool
from taskyard.pools.provider import EngineRefusal, Launch, ListedWorker, Site, one_line

PAGE_SIZE = 500
SECRET_PATIENCE = timedelta(minutes=2)  # for a Secret to follow its Pod, and for the kubelet to look again
PLUGIN_PATIENCE_SECONDS = 30  # for a credential plugin
# The kernel kills the whole container when it passes its limit, so the worker's own processes need some beyond `mem`.
_LEAST_HEADROOM_BYTES, _HEADROOM_FRACTION = 256 * 2**20, 0.05
_NOT_EVICTABLE = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
_RESTRICTED = {  # what a namespace with the `restricted` Pod Security level demands of each container
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
_WORKER = "taskyard/worker"  # an annotation, since not every worker's name is valid in a label

_Object = dict[str, Any]

logging.getLogger("httpx2").setLevel(logging.WARNING)  # lightkube's; or each poll would be in the server's log


class Kubernetes:
    """The provider that runs each worker as a Pod."""

    def __init__(self, site: Site, pool: Pool) -> None:
        self._site, self._pool = site, pool
        self._labels: _Object = {"taskyard/store": site.store, "taskyard/pool": f"pool-{_slug(site.pool)}"}
        self._client: Client | None = None  # created on first use, and again after an error

    def start(self, launch: Launch) -> None:
        """Create the worker's Pod, and then the Secret with its join string. Either may exist already."""
        name = self._pod_name(launch.name)
        pod = self._pod(name, launch, restricted=False)
        with self._api() as api:
            with _ignoring(HTTPStatus.CONFLICT):
                try:
                    api.create(pod)
                except ApiError as error:
                    # Only where it is demanded, since an image that runs as root cannot start under these rules.
                    if error.status.code != HTTPStatus.FORBIDDEN or "PodSecurity" not in (error.status.message or ""):
                        raise
                    api.create(self._pod(name, launch, restricted=True))
            (made,) = api.list(Pod, fields={"metadata.name": name})
            owner = OwnerReference(apiVersion="v1", kind="Pod", name=name, uid=made.to_dict()["metadata"]["uid"])
            about = ObjectMeta(name=name, labels=self._labels, ownerReferences=[owner])
            try:
                with _ignoring(HTTPStatus.CONFLICT):
                    api.create(Secret(metadata=about, immutable=True, stringData={"join": launch.join}))
            except ApiError:
                api.delete(Pod, name)
                raise

    def workers(self) -> list[ListedWorker]:
        """List the Pods that have this pool's labels."""
        with self._api() as api:
            pods = [pod.to_dict() for pod in api.list(Pod, labels=self._labels, chunk_size=PAGE_SIZE)]
        return [_describe_worker(pod) for pod in pods if _WORKER in pod["metadata"].get("annotations", {})]

    def stop(self, name: str) -> None:
        """Delete the worker's Pod, and with it the Secret."""
        with self._api() as api, _ignoring(HTTPStatus.NOT_FOUND):
            api.delete(Pod, self._pod_name(name))

    def _pod_name(self, worker: str) -> str:
        """Return the name of a worker's Pod. It has at most 63 characters, since it is also the Pod's host name."""
        digest = hashlib.sha256((self._site.prefix + worker).encode()).hexdigest()
        return f"taskyard-{_slug(worker)}-{digest[:10]}"

    def _pod(self, name: str, launch: Launch, *, restricted: bool) -> Pod:
        """Build a worker's Pod from the pool's template. With `restricted`, it meets that Pod Security level."""
        wanted = copy.deepcopy(self._pool.pod_template or {})
        try:
            self._fill_in(wanted, name, launch)
            if restricted:
                for container in wanted["spec"]["containers"]:
                    container["securityContext"] = _RESTRICTED | container.get("securityContext", {})
            pod = msgspec.convert(wanted, Pod)
        except (msgspec.ValidationError, AttributeError, TypeError, KeyError) as error:
            raise EngineRefusal(f"the pool's pod_template is not a Pod: {error}") from None
        if unknown := next(_unknown_fields(wanted, pod.to_dict()), None):
            raise EngineRefusal(f"the pool's pod_template has {unknown}, which a Pod has not. Check its spelling.")
        return pod

    def _fill_in(self, pod: _Object, name: str, launch: Launch) -> None:
        """Add a worker's name, command and resources to a copy of the template, whose first container is the worker."""
        about, spec = pod.setdefault("metadata", {}), pod.setdefault("spec", {})
        about["name"] = name
        about.setdefault("labels", {}).update(self._labels)
        about["annotations"] = _NOT_EVICTABLE | about.get("annotations", {}) | {_WORKER: launch.name}
        spec["restartPolicy"] = "Never"  # the join string works once
        spec.setdefault("automountServiceAccountToken", False)
        spec.setdefault("enableServiceLinks", False)  # a Service named taskyard would set TASKYARD_ variables
        spec["containers"] = spec.get("containers") or [{}]
        worker = spec["containers"][0]
        worker["image"] = self._pool.image or worker.get("image")
        worker.setdefault("name", "worker")
        worker.setdefault("command", ["taskyard"])
        worker.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
        # Kubernetes reads $(NAME) as a variable, and $$ as one $.
        options = [argument.replace("$", "$$") for argument in launch.worker_arguments()]
        # With GPUs, the container holds just its own. Without, some images would show it all of the node's.
        gpus = [] if launch.gpus else ["--gpus=none"]
        worker["args"] = ["worker", *options, *gpus, "--no-shared-files", "--host=$(POD_IP)"]
        worker.setdefault("env", []).extend(
            [
                {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                {"name": "TASKYARD_JOIN", "valueFrom": {"secretKeyRef": {"name": name, "key": "join"}}},
            ]
        )
        _add_shared_memory(spec, worker)
        mem_bytes = launch.mem_bytes or 0
        if mem_bytes:
            mem_bytes += max(_LEAST_HEADROOM_BYTES, int(mem_bytes * _HEADROOM_FRACTION))
        limits = {key: str(n) for key, n in (("memory", mem_bytes), ("nvidia.com/gpu", launch.gpus)) if n}
        resources = worker.setdefault("resources", {})
        resources.setdefault("limits", {}).update(limits)
        resources.setdefault("requests", {}).update(limits, cpu=f"{launch.cpus}m")

    @contextmanager
    def _api(self) -> Iterator[Client]:
        """Yield the API client, and turn any error into EngineRefusal.

        After an error the kubeconfig is read again, so that fixing it needs no restart.
        """
        began = time.monotonic()
        try:
            if self._client is None:
                self._client = Client(_kubeconfig(), namespace=self._pool.namespace)
                self._close = weakref.finalize(self, self._client.close)
            yield self._client
        except Exception as error:  # from a kubeconfig, a credential plugin, TLS or HTTP: they share no base class
            if self._client:
                self._close()
            self._client = None
            if isinstance(error, ConfigError) and time.monotonic() - began >= PLUGIN_PATIENCE_SECONDS:
                late = f"the kubeconfig's credential plugin did not answer in {PLUGIN_PATIENCE_SECONDS}s"
                raise EngineRefusal(f"{late}. Run it by hand, since it may want you to log in.") from None
            raise EngineRefusal(
                str(error) if isinstance(error, ApiError) else f"cannot use Kubernetes: {error}"
            ) from None


def _kubeconfig() -> KubeConfig:
    """Read the kubeconfig, and put its credential plugins under a time limit, which lightkube does not set."""
    config = KubeConfig.from_env()
    for plugin in filter(None, (user.exec for user in config.users.values())):
        plugin.args = ["-s", "KILL", str(PLUGIN_PATIENCE_SECONDS), plugin.command, *(plugin.args or ())]
        plugin.command = "timeout"
    return config


def _add_shared_memory(spec: _Object, worker: _Object) -> None:
    """Mount memory at /dev/shm, unless the template mounts something there. By default it holds only 64 MB."""
    mounts = worker.setdefault("volumeMounts", [])
    if not any(mount["mountPath"].rstrip("/") == "/dev/shm" for mount in mounts):
        mounts.append({"name": "taskyard-shm", "mountPath": "/dev/shm"})
        spec.setdefault("volumes", []).append({"name": "taskyard-shm", "emptyDir": {"medium": "Memory"}})


def _slug(name: str) -> str:
    """Reduce a name to the characters and the length that Kubernetes allows in names and labels."""
    return re.sub("[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "x"


@contextmanager
def _ignoring(harmless: HTTPStatus) -> Iterator[None]:
    """Suppress an API error that has this status."""
    try:
        yield
    except ApiError as error:
        # A write that lost a race for a quota is a conflict too, and has made nothing.
        if error.status.code != harmless or error.status.reason == "Conflict":
            raise


def _unknown_fields(given: Any, kept: Any, path: str = "") -> Iterator[str]:
    """Yield the path of each field that lightkube left out as unknown, so that a misspelt one can be reported."""
    if isinstance(given, dict) and isinstance(kept, dict):
        for key, value in given.items():
            if key in kept:
                yield from _unknown_fields(value, kept[key], f"{path}{key}.")
            elif value is not None:
                yield path + key
    elif isinstance(given, list) and isinstance(kept, list):
        for each, its in zip(given, kept, strict=True):
            yield from _unknown_fields(each, its, path)


def _describe_worker(pod: _Object) -> ListedWorker:
    """Work out a worker's state, and the reason for it, from its Pod."""
    about, status = pod["metadata"], pod.get("status", {})
    states = {
        each["name"]: each.get("state", {})
        for each in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    }
    worker = states.get(pod["spec"]["containers"][0]["name"], {})
    unplaced = [c for c in status.get("conditions", []) if c["type"] == "PodScheduled" and c["status"] != "True"]
    troubles = [
        each
        for state in states.values()
        for kind, each in state.items()
        if (kind == "waiting" and each.get("reason") != "PodInitializing") or each.get("exitCode")
    ]
    said = [each.get(key) for each in (status, *unplaced, *troubles) for key in ("reason", "message")]
    words = one_line(": ".join(filter(None, said))) or status.get("phase", "")
    # A server that died between making the Pod and its Secret has left a Pod that can never start.
    stranded = (
        f'"{about["name"]}" not found' in words
        and datetime.now(UTC) - datetime.fromisoformat(about["creationTimestamp"]) > SECRET_PATIENCE
    )
    # A second container can keep the Pod running after the worker has ended.
    if stranded or "terminated" in worker or status.get("phase") in ("Succeeded", "Failed"):
        # If the kubelet last saw the worker running, the control plane has failed the Pod for its silent node.
        return ListedWorker(about["annotations"][_WORKER], "lost" if "running" in worker else "ended", words)
    waits = status.get("phase", "Pending") == "Pending" and "running" not in worker
    return ListedWorker(about["annotations"][_WORKER], "pending" if waits else "running", words)
