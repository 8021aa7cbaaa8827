"""A user's service and schedule, which last for the whole soak."""

import itertools
import json
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from taskyard.model.errors import TaskyardError
from tests.services.visiting import PROGRAM, connection_to
from tests.soak.orders import until_answered

SCHEDULE_SECONDS = 5
_REQUESTS_FOR_EACH_VERSION = 40


def keep_service(client, order, enough):
    """Send requests to a service, and replace it now and then. A fault may cost a request, but no answer is wrong.

    This returns only after a request that was sent when the faults had ended has been answered.
    """
    current, uncertain = None, set()  # a start that ended in an error may still have taken effect
    forward = None
    for number in itertools.count():
        if current is None or number % _REQUESTS_FOR_EACH_VERSION == 0:
            try:
                command = [*PROGRAM, str(number)]
                client.start_service(order.tag, command, cpus=0.1, replicas="1-2", wait=True, timeout=20)
                current = str(number)
            except (TaskyardError, TimeoutError):
                uncertain.add(str(number))
        if current is None or (forward := _forwarding(order.tag, forward)) is None:
            continue
        is_last = enough.wait(0.5)
        with suppress(OSError, HTTPException), connection_to(forward.port) as connection:
            connection.request("GET", f"/?{number}")
            if (response := connection.getresponse()).status != 200:
                continue
            answer = json.load(response)
            order.answers += 1
            if answer["query"] != str(number) or answer["version"] not in {current, *uncertain}:
                order.wrong.append(f"request {number} to version {current} got {answer}")
            if is_last:
                break
    with forward:
        forward.terminate()
    until_answered(client.stop_service, name=order.tag)


def _forwarding(name, process):
    """Return a running `taskyard forward` with its `port`, or None if a fault keeps a new one from starting."""
    if process:
        return process
    process = subprocess.Popen([sys.executable, "-m", "taskyard", "forward", name], stdout=subprocess.PIPE, text=True)
    if url := process.stdout.readline():
        process.port = int(url.rpartition(":")[2])
        return process
    process.communicate()
    return None


def keep_schedule(client, order, enough):
    """Keep a schedule whose runs note their times. This returns only after a run that follows the end of the faults."""
    marks = Path("runs", order.tag)
    marks.touch()
    script = f"echo $TASKYARD_SCHEDULED_AT $TASKYARD_JOB_ID >> {marks}"
    first = until_answered(client.submit, shell=script, every=f"{SCHEDULE_SECONDS}s", key=order.tag, **order.options())
    enough.wait()
    size = marks.stat().st_size
    while marks.stat().st_size == size:
        time.sleep(0.2)
    client.remove_schedule(first.id)
