"""The outbox, over a real spool."""

import os
import random
import tempfile
from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from taskyard.model.messages.wire import STDERR, STDOUT, Ended
from taskyard.model.states import Cause
from taskyard.worker.agent.outbox import Outbox
from taskyard.worker.disk.spool import SpoolReader, SpoolWriter, path_of

MIB = 2**20
NOISE = random.Random(0).randbytes(3 * MIB)
KEY = (1, 0)


def end_of(key, sizes=(0, 0)):
    return Ended(key, Cause.EXITED, 0, 0, 0, output_bytes=sizes)


def spooled(folder, data):
    writer = SpoolWriter(str(folder), KEY, 0)
    writer.write(STDOUT, data)
    writer.close()
    return end_of(KEY, writer.sizes)


def drain(outbox):
    reports = []
    while outbox.has_news:
        reports.append(outbox.take_report())
    return reports


def test_an_end_is_sent_on_each_link_until_it_is_acknowledged(tmp_path):
    outbox = Outbox(SpoolReader(str(tmp_path)))
    outbox.ended(end_of(KEY))
    assert [report.ended for report in drain(outbox)] == [[end_of(KEY)]]
    outbox.reset()
    (report,) = drain(outbox)
    assert outbox.acknowledge(report.number) == [KEY]
    outbox.reset()
    assert not outbox.has_news


def test_a_server_that_does_not_acknowledge_is_sent_a_bounded_amount(tmp_path):
    outbox = Outbox(SpoolReader(str(tmp_path)))
    outbox.ended(spooled(tmp_path, NOISE * 7))
    reports = drain(outbox)
    assert 0 < sum(len(piece.data) for report in reports for piece in report.output) <= 10 * MIB
    assert not any(report.ended for report in reports)


def test_a_new_agent_goes_on_from_no_later_than_what_the_server_has(tmp_path):
    spool, end = SpoolReader(str(tmp_path)), spooled(tmp_path, NOISE)
    first, second = Outbox(spool), Outbox(spool)
    first.ended(end)
    first.acknowledge(drain(first)[0].number)
    second.recovered(end)
    pieces = [piece for report in drain(second) for piece in report.output]
    assert pieces[0].offset <= MIB
    assert b"".join(piece.data for piece in pieces) == NOISE[pieces[0].offset :]


def test_an_end_says_so_if_its_output_was_deleted_from_the_spool(tmp_path):
    outbox = Outbox(SpoolReader(str(tmp_path)))
    outbox.ended(spooled(tmp_path, b"gone"))
    os.unlink(path_of(str(tmp_path), KEY, STDOUT))
    assert "deleted" in outbox.take_report().ended[0].detail


STEPS = st.tuples(
    st.sampled_from(["write", "write", "end", "send", "send", "commit", "commit unheard", "cut"]),
    st.sampled_from([(1, 0), (1, 1), (2, 0)]),
    st.sampled_from([STDOUT, STDERR]),
    st.sampled_from([1, 5000, MIB, 2 * MIB + 7]),
)


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=8, max_size=25))
def test_output_arrives_whole_and_before_its_end_however_the_link_is_cut(steps):
    with tempfile.TemporaryDirectory() as folder:
        outbox, writers, in_flight = Outbox(SpoolReader(folder)), {}, []
        written, saved, ended, saved_ends = defaultdict(bytes), defaultdict(bytes), set(), set()

        def finish(key):
            writers[key].close()
            outbox.ended(end_of(key, writers[key].sizes))
            ended.add(key)

        def commit():
            report = in_flight.pop(0)
            for piece in report.output:
                have = saved[piece.key, piece.stream]
                assert piece.offset <= len(have)
                saved[piece.key, piece.stream] += piece.data[len(have) - piece.offset :]
            for end in report.ended:
                assert all(saved[end.key, stream] == written[end.key, stream] for stream in (STDOUT, STDERR))
                saved_ends.add(end.key)
            return report.number

        for step, key, stream, size in steps:
            writer = writers.setdefault(key, SpoolWriter(folder, key, 0))
            if step == "write" and key not in ended:
                writer.write(stream, NOISE[-size:])
                written[key, stream] += NOISE[-size:]
                outbox.wrote(key, writer.sizes)
            elif step == "end" and key not in ended:
                finish(key)
            elif step == "send":
                in_flight.append(outbox.take_report())
            elif step == "commit" and in_flight:
                outbox.acknowledge(commit())
            elif step == "commit unheard" and in_flight:
                commit()
            elif step == "cut":
                in_flight.clear()
                outbox.reset()

        for key in writers.keys() - ended:
            finish(key)
        while not outbox.all_acknowledged or outbox.has_news:
            in_flight.append(outbox.take_report())
            while in_flight:
                outbox.acknowledge(commit())
        assert (saved_ends, outbox.ends, os.listdir(folder)) == (ended, {}, [])
