"""The tunnel between a server and a machine, over a real pair of sockets."""

import asyncio
import os
import socket
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskyard.machines.bundle import own_bundle
from taskyard.machines.tunnel import Tunnel
from taskyard.model.errors import BadInput
from taskyard.model.machines import NewMachine


def test_a_connection_that_nobody_reads_holds_up_no_other_and_all_end_with_the_tunnel():
    content = os.urandom(20 * 1024 * 1024)

    async def main():
        streams = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        near, far = (Tunnel(reader, writer.write) for reader, writer in streams)
        accepted = asyncio.Queue()

        async def accept():
            ours, theirs = socket.socketpair()
            accepted.put_nowait(await asyncio.open_connection(sock=theirs))
            return ours

        async def connect():
            ours, theirs = socket.socketpair()
            near.open(ours)
            streams.extend([await asyncio.open_connection(sock=theirs), await accepted.get()])
            return streams[-2][1], streams[-1][0]

        running = asyncio.gather(near.run(), far.run(accept))
        (stalled, late), (sender, receiver), (_, idle) = [await connect() for _ in range(3)]
        for writer in (stalled, sender):
            writer.write(content)
            writer.close()
        assert await receiver.read() == content
        assert stalled.transport.get_write_buffer_size() > len(content) / 2
        assert await late.read() == content
        streams[0][1].close()
        assert await idle.read() == b""
        await running
        for _, writer in streams:
            writer.close()
        await asyncio.gather(*(writer.wait_closed() for _, writer in streams), return_exceptions=True)

    asyncio.run(main())


@pytest.mark.parametrize(
    "fields",
    [
        *({"destination": text} for text in ("-oProxyCommand=x", "a b", "a;b", "$(a)@b", "a@-b", "", "ssh://a", "a\n")),
        *({"destination": "a", "python": text} for text in ("a b", "a'b", "$a", "-c", "a\n")),
        {"destination": "a", "mem": "lots"},
        {"destination": "a", "gpus": "\0"},
    ],
)
def test_what_ssh_or_a_shell_could_misread_is_refused(fields):
    with pytest.raises(BadInput):
        NewMachine(**fields).check()


def test_machines_lists_a_host_once_however_many_workers_it_has(rig):
    rig.start(worker=False)
    for name in ("a", "b"):
        rig.add_worker(name, "--gpus", "0")
    rig.add_worker("c", "--host", "other", "--cpus", 3, "--gpus", "none")
    listed = {each["name"]: each for each in rig.json("machines")}
    here = listed[socket.gethostname()]
    assert (len(listed), listed["other"]["cpus"], listed["other"]["ssh"]) == (2, 3, None)
    assert (here["workers"], here["cpus"], len(here["gpus"])) == (["a", "b"], rig.worker("a").cpus, 1)
    assert rig.cli("--version").stdout.split()[1] in rig.cli("machines").stdout


def test_machines_that_are_added_together_share_one_bundle(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (bundle,) = set(pool.map(own_bundle, [str(tmp_path)] * 4))
    assert bundle.platform == sysconfig.get_config_var("EXT_SUFFIX")
