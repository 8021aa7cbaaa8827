"""`python -m tests.soak.early_user`: a user of the last release, who leaves unfinished work for the upgrade."""

import os

import taskyard
from tests.soak import work
from tests.soak.orders import Book, Order


def main():
    os.umask(0)
    client, book, earlier = taskyard.Client(), Book("early"), None
    for number, (size, seconds) in enumerate([(20, 0), (4, 3), (20, 0.3), (30, 0)]):
        order = Order(tag=f"early-{number}", kind="after", size=size, seconds=seconds, lines=10, rerun="never")
        order.after = earlier.id if number == 3 else None
        earlier = client.submit(shell=work.script(order), array=range(size), after=order.after, **order.options())
        order.job = earlier.id
        book.note(order)
        if number == 0:
            earlier.wait()

    order = Order(tag="early-calls", kind="detached", size=20, seconds=0.1, rerun="never")
    pool = taskyard.Executor(client=client, detach=True, **order.options())
    rows = [(order.tag, number, order.seconds, 0, bytes(100_000)) for number in range(order.size)]
    pool.map(work.call, *zip(*rows, strict=True))
    order.job = next(iter(pool.jobs))
    book.note(order)
    pool.shutdown(wait=False)


if __name__ == "__main__":
    main()
