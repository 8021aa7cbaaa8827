"""Point out what a change of settings did that its author may not have meant, as after a misspelt name."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches

from taskyard.client import Client
from taskyard.model.configuration import settings
from taskyard.model.configuration.settings import Value
from taskyard.model.resources import label_choices
from taskyard.model.text import quoted


def of_new_names(before: Mapping[str, Value], after: Mapping[str, Value]) -> Iterator[str]:
    """Name each queue and pool that the change made, and any older one with a similar name."""
    old, new = settings.in_force(before), settings.in_force(after)
    for name in sorted(new.queues.keys() - old.queues.keys()):
        yield f"made a new queue {name}, with a share of {new.queues[name].weight / new.total_weight:.0%}"
        yield from _of_similar("queue", name, old.queues)
    for name in sorted(new.pools.keys() - old.pools.keys()):
        yield f"made a new pool {name}"
        yield from _of_similar("pool", name, old.pools)


def _of_similar(kind: str, name: str, known: Collection[str]) -> Iterator[str]:
    """Yield a warning if an existing queue or pool has a name like the new one's."""
    if similar := _closest(name, known):
        yield (
            f"there is also a {kind} named {similar}. "
            f"If you meant that one, remove the new one with `taskyard config unset {kind}s.{name}`."
        )


def of_unknown_names(client: Client, changed: Collection[str], values: Mapping[str, Value]) -> Iterator[str]:
    """Name the workers, users and labels in the changed settings that the server does not know yet."""
    now = settings.in_force(values)
    users = {f"queues.{name}.users": queue.users for name, queue in now.queues.items()}
    users |= {f"pools.{name}.owner": [pool.owner] for name, pool in now.pools.items() if pool.owner}
    labels = {f"queues.{name}.labels": queue.labels for name, queue in now.queues.items()}
    for key in changed:
        if key == "exclude_workers":
            yield from _of_unknown("worker", now.exclude_workers, {each.name for each in client.workers()})
        elif key in users:
            known = {client.identity().user, *(token.user for token in client.tokens())}
            yield from _of_unknown("user", users[key], known)
        elif key in labels:
            offered = [label for worker in client.workers() for label in worker.labels.items()]
            offered += (label for pool in now.pools.values() for label in pool.labels)
            wanted = ["=".join(one) for label in labels[key] for choice in label_choices(*label) for one in choice]
            yield from _of_unknown("label", wanted, set(map("=".join, offered)))


def _of_unknown(kind: str, names: Collection[str], known: Collection[str]) -> Iterator[str]:
    """Yield a warning for each name that is not known, with the closest one that is."""
    for name in names:
        if name not in known:
            similar = _closest(name, known)
            yield f"the server knows no {kind} {quoted(name)} yet." + (f" Did you mean {similar}?" if similar else "")


def _closest(name: str, known: Collection[str]) -> str | None:
    """Return the known name that is most like this one, ignoring case."""
    by_folded = {each.casefold(): each for each in known}
    return next((by_folded[each] for each in get_close_matches(name.casefold(), by_folded, n=1)), None)
