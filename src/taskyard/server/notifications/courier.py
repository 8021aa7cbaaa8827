"""Deliver the messages that the store holds, and try again after a failure.

A message counts as delivered only once its receiver has accepted it, so a crash may repeat one but loses none. The
sending is done by `sender.py` in a process of its own, so that a slow receiver cannot hold up the server.
"""

import asyncio
import logging
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qsl, quote, urlencode

import msgspec

from taskyard.model.back_off import BackOff
from taskyard.model.errors import TaskyardError
from taskyard.model.notifications import targets
from taskyard.model.notifications.messages import Mail
from taskyard.server.commit.loop import CommitLoop
from taskyard.server.notifications import subscribing
from taskyard.server.notifications.orders import Order, Outcome
from taskyard.store import notifications
from taskyard.store.notifications import Delivery, Recipient, Try

log = logging.getLogger("taskyard")
BACK_OFF = BackOff(first_seconds=1.0, longest_seconds=1800.0)
MOST_TRIES = 60  # which take about a day
_SENDERS, _SENDERS_FOR_A_USER = 8, 2
_MESSAGES_FOR_A_SENDER = 50
_ANSWER_SECONDS = 60.0  # for each message, however slowly its receiver trickles an answer
_LOOK_SECONDS = 60.0  # a commit that was reported as failed may have saved a message all the same
_SENDER = "import sys; sys.path[:] = sys.argv[1:]; import taskyard.server.notifications.sender as s; s.main()"


class Courier:
    """Keeps a few senders at work, each for one recipient. It keeps nothing that a restart would need."""

    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._sending: dict[Recipient, asyncio.Task[None]] = {}

    async def tend(self) -> None:
        """Start a sender for each recipient whose messages are due, and then wait until there may be more to do."""
        wake, now = self._loop.messages_are_due, time.time()
        wake.clear()
        recipients, next_at = await self._loop.query(partial(notifications.waiting, now=now))
        busy = Counter(recipient.user for recipient in self._sending)
        for recipient in recipients:
            has_space = len(self._sending) < _SENDERS and busy[recipient.user] < _SENDERS_FOR_A_USER
            if has_space and recipient not in self._sending:
                busy[recipient.user] += 1
                self._sending[recipient] = asyncio.create_task(self._serve(recipient))
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS if next_at is None else min(next_at - now, _LOOK_SECONDS)):
                await wake.wait()

    async def _serve(self, recipient: Recipient) -> None:
        """Try some of a recipient's messages, and save the outcomes."""
        loop = self._loop
        try:
            read = partial(notifications.due_for, recipient=recipient, now=time.time(), most=_MESSAGES_FOR_A_SENDER)
            if due := await loop.query(read):
                outcomes = await self._outcomes(recipient, [each.message for each in due])
                now = time.time()
                tries = [_try(delivery, outcome, now) for delivery, outcome in zip(due, outcomes, strict=True)]
                await loop.between_turns(partial(notifications.record_tries, loop.store, tries, now))
        except (TaskyardError, OSError) as error:  # of the store, or no process could be started
            log.warning("cannot deliver a notification: %s", error)
            await asyncio.sleep(BACK_OFF.seconds(3))
        finally:
            del self._sending[recipient]
            loop.messages_are_due.set()

    async def _outcomes(self, recipient: Recipient, messages: list[str]) -> list[Outcome]:
        """Send messages, unless the settings of today forbid it, and return what became of each."""
        target, reach = recipient.target, None
        if targets.is_mail_address(target):
            mail = await self._loop.query(subscribing.mail_server)
            if mail is None or subscribing.mail_problem(mail, target):
                return [Outcome("the server's mail is no longer set up for this address")] * len(messages)
            target = _mail_url(mail, target)
        elif not recipient.trusted:
            reach = targets.reach_of(target, self._loop.scheduler.settings.notify_allowed)
            if reach is None:
                return [Outcome("the setting notify_allowed no longer allows it", is_final=True)] * len(messages)
        return await _send(Order(target, reach, messages))


def _mail_url(mail: Mail, target: str) -> str:
    """Return the URL with which Apprise sends mail to one address, and to no other, through the mail server."""
    address = target.removeprefix("mailto:")
    server, _, query = mail.url.partition("?")
    options = [(name, value) for name, value in parse_qsl(query) if name.lower() != "to"]
    options.append(("to", address if "@" in address else f"{address}@{mail.domain}"))
    return f"{'/'.join(server.split('/')[:3])}?{urlencode(options, quote_via=quote)}"


async def _send(order: Order) -> list[Outcome]:
    """Run a sender, and return an outcome for each message. Those that it does not reach share the last one."""
    sender = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", _SENDER, *sys.path), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert sender.stdin and sender.stdout
    outcomes: list[Outcome] = []
    rest = Outcome("the process that sends it has ended early")
    try:
        sender.stdin.write(msgspec.json.encode(order))  # and not as an argument, which every account could read
        sender.stdin.close()
        while line := await asyncio.wait_for(sender.stdout.readline(), _ANSWER_SECONDS):
            outcomes.append(outcome := msgspec.json.decode(line, type=Outcome))
            rest = outcome if outcome.holds_for_all else rest
    except TimeoutError:
        rest = Outcome(f"there was no answer in {_ANSWER_SECONDS:g} seconds")
    finally:
        with suppress(ProcessLookupError):
            sender.kill()
        await sender.wait()
    return outcomes + [rest] * (len(order.messages) - len(outcomes))


def _try(delivery: Delivery, outcome: Outcome, now: float) -> Try:
    """Decide whether and when to try a message again."""
    is_settled = not outcome.error or outcome.is_final or delivery.tries + 1 >= MOST_TRIES
    return Try(delivery.id, outcome.error, None if is_settled else now + BACK_OFF.seconds(delivery.tries))
