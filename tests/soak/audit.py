"""Compare what users asked for, what tasks marked, what was done to the cluster, and what the server says."""

import time
from collections import Counter, defaultdict

import msgspec

from taskyard.model.states import UNFINISHED
from tests.soak import work
from tests.soak.orders import Order
from tests.soak.standing import SCHEDULE_SECONDS

_MOST_RERUNS = 3
_WORKER_DEATHS = {"agent killed", "supervisor killed", "whole worker killed"}
_UNHEARD_SECONDS = 120  # for which faults in a row may keep an end from the server
_AFTERMATH_SECONDS = 10  # in which a full disk or a killed runner may still fail a task


class Audit:
    def __init__(self, client, common, blows):
        self._client, self._common, self._blows = client, common, blows
        self._boot = time.time() - work.now()
        self.problems, self.counts = [], Counter()
        self._jobs = {job.id: client.show(job.id, tasks=None) for job in client.jobs(all=True)}
        self._tasks = {(job.id, task.index): task for job in self._jobs.values() for task in job.tasks}
        self._traced = set()  # the tasks that left marks

    def run(self):
        lines = [line for book in (self._common / "orders").iterdir() for line in book.read_bytes().splitlines()]
        orders = {order.tag: order for order in (msgspec.json.decode(line, type=Order) for line in lines)}
        for order in orders.values():
            self._check_order(order)
        for job in self._jobs.values():
            self._check_job(job, orders.get(job.name))
        self.counts["jobs"] = len(self._jobs)
        return self

    def _require(self, condition, problem):
        if not condition:
            self.problems.append(problem)
        return condition

    def _check_order(self, order):
        self.problems += [f"{order.tag}: {problem}" for problem in order.wrong]
        if order.kind == "service":
            self.counts["requests answered"] += order.answers
            self._require(order.answers, f"{order.tag} never answered")
            return
        if order.kind == "schedule":
            self._check_schedule(order)
            return
        if order.job:
            job = self._jobs.get(order.job)
            is_kept = job and (job.name, len(job.tasks)) == (order.tag, order.size)
            self._require(is_kept, f"{order.tag}: job {order.job} was acknowledged, and is lost")
        marks, path = defaultdict(list), self._common / "marks" / order.tag
        for mark in map(work.Mark.read, path.read_text().splitlines() if path.exists() else []):
            marks[mark.number].append(mark)
        check = self._check_resumed if order.kind == "resumed" else self._check_task
        succeeded = {number for number, own in marks.items() if check(order, own)}
        self.counts[f"{order.kind} succeeded"] += len(succeeded)
        unfounded = set(order.received) - succeeded
        self._require(not unfounded, f"{order.tag}: results came for {sorted(unfounded)}, which have not succeeded")
        if order.kind in ("array", "after", "cancel", "snapshot") and len(succeeded) == order.size:
            wanted = b"".join(work.output(order, number) for number in range(order.size))
            self._require(self._client.job(order.job).logs() == wanted, f"{order.tag}: its output is wrong")

    def _check_schedule(self, order):
        """No time has two jobs, and every time is a whole number of periods after the first."""
        lines = (self._common / "runs" / order.tag).read_text().splitlines()
        runs = sorted({(float(due), int(job)) for due, job in map(str.split, lines)})
        self._traced |= {(job, 0) for _, job in runs}
        self.counts["scheduled runs"] += len(runs)
        periods = [(due - runs[0][0]) / SCHEDULE_SECONDS for due, _ in runs]
        self._require(len(set(map(round, periods))) == len(runs) > 1, f"{order.tag} made a run twice, or none: {runs}")
        self._require(all(abs(each - round(each)) < 0.01 for each in periods), f"{order.tag} has drifted: {runs}")

    def _check_resumed(self, order, marks):
        """Whether it succeeded in either run. The second may run it only if it had not succeeded in the first."""
        runs = [[mark for mark in marks if (mark.job == order.first_run) == is_first] for is_first in (True, False)]
        first, second = (bool(own) and self._check_task(order, own) for own in runs)
        if first and runs[1]:
            was_lost = any(each.state == "lost" for each in self._tasks[order.first_run, marks[0].number].attempts)
            self._require(was_lost or self._was_given_up(marks), f"{order.tag}: a finished call ran again: {marks}")
        return first or second

    def _follows_another(self, job, task, order):
        """Whether a call of a tree has ended, with no attempt, as its parent or the call that it joined did."""
        parent = self._tasks.get((job.id, work.parent_of(task.index)))
        joined = self._tasks.get((order.first_run, task.index)) if job.id != order.first_run else None
        if task.state == "succeeded":
            return joined is not None and joined.state == "succeeded"
        sources = [each for each in (parent, joined) if each]
        if any(each.state != "succeeded" for each in sources):
            return True
        # A source that was lost may have succeeded since. A call that was itself lost is cancelled as its job closes.
        may_be_from_a_loss = bool(sources) or task.state == "cancelled"
        return may_be_from_a_loss and self._struck({"link cut until lost"}, job.submitted_at - self._boot, work.now())

    def _check_task(self, order, marks):
        """Whether it succeeded."""
        name, ids = f"{order.tag}.{marks[0].number}", {(mark.job, mark.index) for mark in marks}
        self._traced |= ids
        if not self._require(len(ids) == 1 and ids <= self._tasks.keys(), f"{name} ran as the tasks {sorted(ids)}"):
            return False
        task = self._tasks[ids.pop()]
        records = {attempt.number: attempt for attempt in task.attempts}
        starts = sorted((mark for mark in marks if mark.kind == "start"), key=lambda mark: mark.attempt)
        made = {(mark.kind, mark.attempt) for mark in marks}
        story = f"{name} (--rerun {order.rerun}, --retries {order.retries}): {marks}, {task}"
        is_on_record = len(starts) == len({mark.attempt for mark in starts} & records.keys())
        if not self._require(is_on_record, f"ran more often than the server knows: {story}"):
            return False
        self.counts["reruns"] += len(starts) - 1
        if task.state == "succeeded":
            self._require(("end", max(records)) in made, f"succeeded without reaching its end: {story}")
        if order.rerun == "always" and len(starts) > 1 and self._was_given_up(starts):
            self.counts["overlaps that --rerun always allows"] += any(mark.kind == "overlap" for mark in marks)
            return task.state == "succeeded"
        self._require(all(mark.kind != "overlap" for mark in marks), f"two attempts overlapped: {story}")
        for start in starts:
            record = records[start.attempt]
            if record.state == "lost":
                self._require(self._was_struck(start, record), f"died with no fault to explain it: {story}")
            elif record.state == "failed" and ("fail", start.attempt) not in made:
                self._require(self._may_fail(record), f"failed with no fault to explain it: {story}")
        before = Counter(records[start.attempt].state for start in starts if start.attempt < max(records))
        allowed = Counter(lost=0 if order.rerun == "never" else _MOST_RERUNS, failed=order.retries)
        self._require(before <= allowed, f"ran again without leave: {story}")
        return task.state == "succeeded"

    def _struck(self, kinds, first, last, worker=None):
        return any(
            blow.kind in kinds and blow.worker == worker and blow.began <= last and first <= blow.healed
            for blow in self._blows
        )

    def _was_given_up(self, starts):
        times = [start.at for start in starts]
        return self._struck({"link cut until lost"}, min(times), max(times))

    def _was_written_off(self, record):
        """Whether its worker was cut off until it counted as lost, while the server had yet to hear of its end."""
        ended = record.ended_at - self._boot if record.ended_at else work.now()
        return self._struck({"link cut until lost"}, ended - _AFTERMATH_SECONDS, ended + _UNHEARD_SECONDS)

    def _was_struck(self, start, record):
        """Its keeper was killed, or its worker was while the attempt had no recorded end."""
        ended = record.ended_at - self._boot if record.ended_at else work.now()
        # Only a task that starts just as its keeper is killed finds itself the child of another process.
        return (
            any(start.parent in blow.pids for blow in self._blows)
            or self._struck({"keeper killed"}, start.at - 1, ended + 1, start.worker)
            or self._struck(_WORKER_DEATHS, start.at, ended + 1, start.worker)
        )

    def _may_fail(self, record):
        began = record.started_at or record.ended_at
        first, last = began - self._boot - _AFTERMATH_SECONDS, record.ended_at - self._boot + 1
        kinds = {"runner killed"} if "signal 9" in record.detail else {"worker's disk filled"}
        is_for_space = record.cause == "disk-full" or "the server's disk" in record.detail
        is_refused = is_for_space and self._struck({"server's disk filled"}, first, last)
        is_too_late = "credential ended" in record.detail and self._struck({"link cut until lost"}, first, work.now())
        return is_refused or is_too_late or self._struck(kinds, first, last, record.worker)

    def _load_may_have_failed(self, job, since):
        context = self._jobs.get(job.spec.python and job.spec.python.context)
        loads = [load for replica in context.tasks for load in replica.attempts] if context else []
        failed = [load for load in loads if load.state == "failed" and load.ended_at > since - _AFTERMATH_SECONDS]
        self.counts["calls whose context did not load"] += 1
        return any(map(self._may_fail, failed))

    def _check_job(self, job, order):
        """Every task has ended, and in a way that something accounts for."""
        if (job.spec.python and job.name.startswith("model")) or (order and order.kind == "service"):
            return
        for task in job.tasks:
            self.counts[f"tasks {task.state}"] += 1
            last = task.attempts[-1] if task.attempts else None
            if task.state in UNFINISHED:
                is_fine = False
            elif not last and order and order.kind in ("futures", "resumed"):
                is_fine = self._follows_another(job, task, order)
                self.counts[f"calls that ended as another had: {task.state}"] += 1
            elif task.state == "succeeded":
                is_fine = (job.id, task.index) in self._traced
            elif task.state == "lost":
                deaths = sum(attempt.cause == "died" for attempt in task.attempts)
                is_fine = last.cause == "died" and deaths > (0 if job.spec.rerun == "never" else _MOST_RERUNS)
            elif task.state == "failed" and last and last.state == "failed":
                is_fine = last.exit_code == work.FAILURE_STATUS or "Intended" in last.detail or self._may_fail(last)
            elif task.state == "failed":  # while it waited to run, or to run again
                is_fine = self._load_may_have_failed(job, last.ended_at if last else job.submitted_at)
            elif task.state == "skipped":
                is_fine = order and order.after and self._jobs[order.after].state != "succeeded"
            else:  # a `map` that raises cancels the rest of its calls, and a lost call is cancelled as its job closes
                was_lost = last and job.spec.python and self._was_written_off(last)
                is_fine = task.state == "cancelled" and (
                    was_lost or (order and (order.cancelled or order.kind == "map"))
                )
            self._require(is_fine, f"job {job.id} ({job.name}) has a task that nothing accounts for: {task}")
