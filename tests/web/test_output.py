"""The end of some output as a terminal would show it, read from a real server."""

import asyncio
import random
import sys

import pytest

from taskyard.model.api import OutputPage, OutputQuery, Piece, Progress
from taskyard.web.emulator import COLUMNS, Emulator
from taskyard.web.output import MOST_LINES, Tail
from tests.rig import until

SHOWN = [
    ("50%\r100%\n", ["100%"]),
    ("longer text\rshort\n", ["shortr text"]),
    ("longer text\r\x1b[Kshort\r\n", ["short"]),
    ("a\nb\n\x1b[2A\x1b[2Kc\n", ["c", "b"]),
    ("one\n\nthree", ["one", "", "three"]),
    ("a\tb\n", ["a       b"]),
    ("\x1b[38:5:196mred\x1b[0m \x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\\n", ["red link"]),
    ("\x1bP+q544e\x1b\\\x1b[>4;2m\x1b[?25lplain\x1b(B\n", ["plain"]),
    ("\x1b[1;2;3Aodd\x1b[9K \x1b[²Acodes\nnext\n", ["odd codes", "next"]),
    ("⚠️ 漢字 e\u0301 \x01end\n", ["⚠ 漢字 é end"]),
    ("before\n\x1b[?1049h\x1b[Hfull screen\x1b[?1049lafter\n", ["before", "full screen", "after"]),
    ("x" * (COLUMNS + 1), ["x" * COLUMNS, "x"]),
]


def emulated(*pieces):
    emulator = Emulator(MOST_LINES)
    for stamp, piece in enumerate(pieces, 1):
        emulator.feed(piece, stamp)
    return [text for _, text in emulator.lines()]


@pytest.mark.parametrize(("written", "lines"), SHOWN, ids=range(len(SHOWN)))
def test_what_a_terminal_shows(written, lines):
    assert emulated(written.encode()) == lines


def test_output_may_be_cut_anywhere():
    data = "é\x1b[31mred\x1b[0m\n\x1b]0;title\x07漢\n\x1b[A\x1b[Kz\n".encode()
    assert {tuple(emulated(data[:at], data[at:])) for at in range(len(data))} == {("éred", "z")}


def test_no_codes_keep_later_output_from_being_shown():
    chance, parts = (
        random.Random(1),
        [*"\x1b\x1b\x1b[[[;;?#%(0123456789\r\n\b\t@ABCDEFGHJKLMPXacdefghlmnr", "漢", "\u0301"],
    )
    for _ in range(200):
        noise = "".join(chance.choices(parts, k=200)).encode()
        assert "fine" in emulated(noise, b"\x18\x18\x1bcfine\n")[-1], noise


@pytest.mark.parametrize(("ending", "lines"), [(b"\n", ["start", "100%", "done"]), (b"", ["start", "done", "100%"])])
def test_a_bar_stays_last_until_it_ends_and_then_precedes_what_was_printed_with_its_end(ending, lines):
    written = [("stderr", b"\r0%"), ("stdout", b"start\n"), ("stdout", b"done\n"), ("stderr", b"\r100%" + ending)]

    async def fetch(query):
        pieces = [Piece(0, 1, *each) for each in written]
        return OutputPage(pieces=pieces, cursor="", more=False, progress=Progress(jobs=[1], counts={}, finished=True))

    assert [line.text for line in asyncio.run(Tail(OutputQuery()).look(fetch)).lines] == lines


def look(tail, client, job):
    """What the tail shows, and how many bytes it has read for that."""
    sizes = []

    async def fetch(query):
        page = next(client.output(job.id, query))
        sizes.extend(len(piece.data) for piece in page.pieces)
        return page

    shown = asyncio.run(tail.look(fetch))
    return [line.text for line in shown.lines], shown.is_cut, sum(sizes)


def test_after_the_first_look_only_what_is_new_is_read(shared):
    program = "print('top'); print(*(f'{n:>99}' for n in range(3000)), sep='\\r', end='', flush=True)"
    job = shared.submit(shell=f'{sys.executable} -c "{program}"; until [ -e more ]; do sleep 0.05; done; echo " done"')
    until(lambda: job.logs().endswith(b"2999"))
    tail = Tail(OutputQuery())
    assert look(tail, shared.client, job)[:2] == (["top", f"{2999:>99}"], False)
    (shared.dir / "more").touch()
    job.wait()
    assert look(tail, shared.client, job) == (["top", f"{2999:>99} done"], False, 6)


def test_a_bar_that_is_too_long_to_read_is_marked_as_cut(shared):
    job = shared.submit([sys.executable, "-c", "print('top'); print(*(f'{n:>999}' for n in range(5000)), sep='\\r')"])
    job.wait()
    assert look(Tail(OutputQuery()), shared.client, job)[:2] == ([f"{4999:>999}"], True)


def test_the_bars_of_several_tasks_keep_their_own_lines(shared):
    job = shared.submit(shell="printf 'a\\r'; echo kept >&2; printf '%s\\n' $TASKYARD_INDEX", array="1-3")
    job.wait()
    assert sorted(look(Tail(OutputQuery()), shared.client, job)[0]) == ["1", "2", "3", *["kept"] * 3]
