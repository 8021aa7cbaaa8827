"""A real Kubernetes control plane, with one node whose kubelet is a stand-in."""

import json
import secrets
import ssl
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.engines.daemons import INSTALLED, daemons
from tests.engines.kubelet import Kubelet
from tests.rig import needs

RBAC = Path(__file__).parents[2] / "deploy" / "rbac.yaml"
_PROGRAMS = INSTALLED / "kubernetes" / "bin"
_ADDRESS = "https://127.0.0.1:6443"
_ETCD = "http://127.0.0.1:2379"
_CONTROLLERS = "job,garbagecollector,serviceaccount,resourcequota,namespace"
_NODE = {"cpu": "2", "memory": "8Gi", "pods": "100"}


class Kubernetes:
    """`api` is an administrator's. A server gets `env`, and with it only what deploy/rbac.yaml grants."""

    def __init__(self, processes):
        self.daemons, self.dir = processes, processes.dir
        self.env = {"KUBECONFIG": str(self.dir / "server.kubeconfig")}
        self._certificate = self.dir / "certificates" / "apiserver.crt"
        self._token = secrets.token_hex()

    def api(self, method, path, body=None):
        """A path with no / at its start is inside the namespace `yard`."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        answer = self._http.request(
            method,
            path if path.startswith("/") else f"/api/v1/namespaces/yard/{path}",
            json=body,
            headers={"Content-Type": f"application/{kind}"},
        )
        if answer.is_error:
            raise httpx.HTTPStatusError(answer.text, request=answer.request, response=answer)
        return answer.json()

    def items(self, kind):
        return self.api("GET", kind)["items"]

    def _start_api_server(self):
        key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
        plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        (self.dir / "accounts.key").write_bytes(key.private_bytes(pem, *plain))
        (self.dir / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self._start("etcd", "--data-dir=etcd", f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}")
        self._start(
            "kube-apiserver",
            *(f"--etcd-servers={_ETCD}", "--watch-cache=false"),  # with the cache, watches fail on this etcd
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--cert-dir=certificates", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            *(f"--service-account-issuer={_ADDRESS}", "--service-cluster-ip-range=10.0.0.0/24"),
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        )
        self.daemons.until(self._certificate.with_suffix(".key").exists, "the API server's certificate")
        self._http = httpx.Client(
            base_url=_ADDRESS,
            verify=ssl.create_default_context(cafile=self._certificate),
            headers={"Authorization": f"Bearer {self._token}"},
            timeout=60,
        )

    def _is_ready(self):
        with suppress(httpx.TransportError):
            return self._http.get("/readyz").is_success

    def _start_the_rest(self):
        self.daemons.until(self._is_ready, "the API server")
        self._write_kubeconfig("admin", self._token)
        options = ["--kubeconfig=admin.kubeconfig", "--secure-port=0", "--leader-elect=false"]
        self._start("kube-controller-manager", *options, f"--controllers={_CONTROLLERS}")
        self._start("kube-scheduler", *options)
        self.api("POST", "/api/v1/nodes", {"metadata": {"name": "node"}, "status": {"capacity": _NODE}})
        self.api("PATCH", "/api/v1/nodes/node", {"spec": {"taints": None}})
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": "yard"}})
        for each in yaml.safe_load_all(RBAC.read_text()):
            group = "/api/v1" if each["apiVersion"] == "v1" else f"/apis/{each['apiVersion']}"
            self.api("POST", f"{group}/namespaces/yard/{each['kind'].lower()}s", each)
        self._write_kubeconfig("server", self.api("POST", "serviceaccounts/taskyard/token", {})["status"]["token"])
        self.daemons.until(lambda: len(self.items("serviceaccounts")) == 2, "the namespace's default account")

    def _start(self, name, *arguments):
        self.daemons.start(name, [_PROGRAMS / name, *arguments], {"HOME": str(self.dir)})

    def _write_kubeconfig(self, user, token):
        cluster = {"server": _ADDRESS, "certificate-authority": str(self._certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": user, "namespace": "yard"}}],
            "current-context": "it",
        }
        (self.dir / f"{user}.kubeconfig").write_text(json.dumps(config))


@contextmanager
def running_kubernetes():
    """Until the end, the caller is in the cluster's network, where only loopback is up."""
    needs((_PROGRAMS / "kube-apiserver").exists(), "Kubernetes, which scripts/engines.sh installs")
    with daemons() as processes:
        cluster = Kubernetes(processes)
        cluster._start_api_server()
        with cluster._http:
            cluster._start_the_rest()
            with Kubelet(cluster):
                yield cluster
