"""Stands in for a kubelet: it runs each bound Pod's first command as a local process, and reports as one would."""

import base64
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import httpx

IMAGE = "taskyard:test"  # the only one that it can pull


class Kubelet(threading.Thread):
    def __init__(self, cluster):
        super().__init__()
        self._cluster, self._closing = cluster, threading.Event()
        self._containers, self._signalled = {}, set()

    def __enter__(self):
        self.start()

    def __exit__(self, *_):
        self._closing.set()
        self.join()
        for process in self._containers.values():
            with process:
                process.kill()

    def run(self):
        while not self._closing.wait(0.2):
            for pod in self._cluster.items("pods"):
                try:
                    if pod["spec"].get("nodeName"):
                        self._tend(pod)
                except httpx.HTTPStatusError as error:
                    if error.response.status_code != 404:
                        raise

    def _tend(self, pod):
        name = pod["metadata"]["name"]
        process = self._containers.get(name)
        if "deletionTimestamp" in pod["metadata"]:
            if process is None or process.poll() is not None:
                self._cluster.api("DELETE", f"pods/{name}?gracePeriodSeconds=0")
            elif name not in self._signalled:
                self._signalled.add(name)
                process.terminate()
        elif process is None:
            self._report(pod, *self._launch(name, pod["spec"]["containers"][0]))
        elif (status := process.poll()) is not None:
            log = (self._cluster.dir / f"{name}.log").read_text()[-2048:]
            end = {"exitCode": 128 - status if status < 0 else status}
            end |= {"reason": "Error", "message": log} if status else {"reason": "Completed"}
            self._report(pod, "Failed" if status else "Succeeded", {"terminated": end})

    def _launch(self, name, container):
        if container["image"] != IMAGE:
            words = f'Back-off pulling image "{container["image"]}"'
            return "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": words}}
        folder = self._cluster.dir / name
        env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(folder)}
        try:
            env |= {each["name"]: self._value(each) for each in container["env"]}
        except httpx.HTTPStatusError:
            words = f'secret "{name}" not found'
            return "Pending", {"waiting": {"reason": "CreateContainerConfigError", "message": words}}
        command = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", word)
            for word in container["command"] + container["args"]
        ]
        folder.mkdir()
        with open(self._cluster.dir / f"{name}.log", "wb") as log:
            self._containers[name] = subprocess.Popen(
                command, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        return "Running", {"running": {}}

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        if field := variable["valueFrom"].get("fieldRef"):
            return {"status.podIP": "127.0.0.1"}[field["fieldPath"]]
        secret = variable["valueFrom"]["secretKeyRef"]
        return base64.b64decode(self._cluster.api("GET", f"secrets/{secret['name']}")["data"][secret["key"]]).decode()

    def _report(self, pod, phase, state):
        container = pod["spec"]["containers"][0]
        if [state] != [each["state"] for each in pod["status"].get("containerStatuses", [])]:
            about = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
            status = {"phase": phase, "containerStatuses": [about | {"ready": "running" in state, "state": state}]}
            self._cluster.api("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status})
