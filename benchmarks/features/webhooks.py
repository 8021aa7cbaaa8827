"""Notifications to a receiver on loopback."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.features.ratios import growth, overhead, two_sizes
from benchmarks.measuring import Plan, Result, expect, until
from benchmarks.servers import running


@contextmanager
def _receiver(states: dict[int, str]) -> Iterator[str]:
    """Yield the URL of a webhook that records the state of each job that it hears of."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()
            states[message["job"]] = message["state"]

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.socket.listen(128)
        threading.Thread(target=receiver.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{receiver.server_port}/hook"
        finally:
            receiver.shutdown()


def webhooks(plan: Plan) -> Iterator[Result]:
    """Jobs with `--notify`, from the first submission to the last message."""
    states: dict[int, str] = {}
    with _receiver(states) as url, running(plan.disk) as server:

        def notified(jobs: int) -> float:
            states.clear()
            began = time.perf_counter()
            ids = [server.submit(["true"], notify=url).id for _ in range(jobs)]
            until(lambda: len(states) >= jobs, "the messages")
            seconds = time.perf_counter() - began
            expect(states, dict.fromkeys(ids, "succeeded"), "the messages")
            return seconds

        def plain(jobs: int) -> float:
            began = time.perf_counter()
            ids = [server.submit(["true"]).id for _ in range(jobs)]
            expect(server.client.wait(f"{ids[0]}-{ids[-1]}").counts, {"succeeded": jobs}, "the jobs")
            return time.perf_counter() - began

        sizes = two_sizes(plan, 50)
        yield growth(plan, "{} jobs that notify a webhook", sizes, notified)
        work = f"{sizes[0]:,} jobs that notify a webhook: time over jobs that do not"
        yield overhead(plan, work, 3, lambda: notified(sizes[0]), lambda: plain(sizes[0]), short=False)
