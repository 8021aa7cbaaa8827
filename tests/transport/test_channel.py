"""A channel reads and writes most frames by itself, and must agree with `websockets` on all of them."""

import asyncio
import itertools
import random

import pytest
from msgspec import msgpack
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side

from taskyard.transport.channel import Channel

SIZES = [0, 1, 125, 126, 127, 65535, 65536, 70000]
MOST_BYTES = 100_000
both_sides = pytest.mark.parametrize("side", list(Side))


class Wire(asyncio.Transport):
    """Joins a channel to the `websockets` peer that reads what it writes."""

    def __init__(self, side):
        self.peer = Protocol(Side.CLIENT if side is Side.SERVER else Side.SERVER)
        self.taken, self.writes = [], 0
        self.channel = Channel(self, side, MOST_BYTES, self.taken.append)

    def get_protocol(self):
        return asyncio.Protocol()

    def set_protocol(self, protocol):
        pass

    def is_closing(self):
        return False

    def write(self, data):
        self.writes += 1
        self.peer.receive_data(data)


def on_wire(side, check):
    async def run():
        check(Wire(side))

    asyncio.run(run())


@both_sides
@pytest.mark.parametrize("seed", range(20))
def test_messages_arrive_whole_and_in_order_however_the_stream_is_cut(side, seed):
    def check(wire):
        chance, peer, sent = random.Random(seed), wire.peer, []
        for _ in range(40):
            sent.append(message := chance.randbytes(chance.choice(SIZES)))
            if chance.random() < 0.3:
                cut = chance.randint(0, len(message))
                peer.send_binary(message[:cut], fin=False)
                peer.send_ping(b"between")
                peer.send_continuation(message[cut:], fin=True)
            else:
                peer.send_binary(message)
        frames = peer.data_to_send()
        stream, at, cuts = b"".join(frames), 0, set()
        for frame in frames:
            cuts.update(at + chance.choice([0, 1, 2, 3, 5, 9, 13, 200]) for _ in range(chance.randrange(3)))
            at += len(frame)
        edges = [0, *sorted(cuts), len(stream)]
        for start, stop in itertools.pairwise(edges):
            wire.channel.data_received(stream[start:stop])
        assert wire.taken == sent and not wire.channel.ended.done()
        assert {frame.opcode for frame in peer.events_received()} == {Opcode.PONG}

    on_wire(side, check)


@both_sides
def test_held_messages_go_out_first_and_in_one_write_with_the_next(side):
    def check(wire):
        messages = [bytes(size) for size in [*range(120, 130), *range(65530, 65540)]]
        for message in messages:
            wire.channel.hold(message)
        assert wire.writes == 0
        wire.channel.close()
        *frames, last = wire.peer.events_received()
        assert [msgpack.decode(frame.data) for frame in frames] == messages
        assert last.opcode is Opcode.CLOSE and wire.writes == 1

    on_wire(side, check)


@both_sides
@pytest.mark.parametrize("fault", ["too long", "wrong masking", "reserved bit", "inside another message"])
def test_nothing_is_taken_from_a_frame_that_breaks_the_protocol_or_after_it(side, fault):
    def check(wire):
        mask = side is Side.SERVER
        good = Frame(Opcode.BINARY, b"good").serialize(mask=mask)
        bad = {
            "too long": Frame(Opcode.BINARY, bytes(MOST_BYTES + 1)).serialize(mask=mask),
            "wrong masking": Frame(Opcode.BINARY, b"bad").serialize(mask=not mask),
            "reserved bit": bytes([good[0] | 0x40]) + good[1:],
            "inside another message": Frame(Opcode.BINARY, b"", fin=False).serialize(mask=mask) + good,
        }
        wire.channel.data_received(good + bad[fault] + good)
        assert wire.taken == [b"good"] and wire.channel.ended.done()
        code = CloseCode.MESSAGE_TOO_BIG if fault == "too long" else CloseCode.PROTOCOL_ERROR
        assert wire.peer.close_rcvd.code == code

    on_wire(side, check)
