"""A worker reads its first message as a Welcome, whatever is sent to it while its Hello is being committed."""

from contextlib import closing

from taskyard.model.messages import wire
from taskyard.model.protocol import WORKER_PATH
from tests.access.peers import hello, orders_until, send, websocket
from tests.access.site import Site

# The server imports this as `sitecustomize`. It sends an order at a moment that real requests hit only by chance.
SEND_AFTER_JOINING = """
from taskyard.model.messages import wire
from taskyard.server.streams.links import Link

join = Link._join

def join_and_send(link, hello):
    refusal = join(link, hello)
    link.send(wire.RetireRunners("early"))
    return refusal

Link._join = join_and_send
"""


def test_an_order_that_is_sent_while_a_worker_attaches_follows_the_welcome(rig, tmp_path):
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(SEND_AFTER_JOINING)
    rig.env["PYTHONPATH"] = str(folder)
    with closing(Site(rig).start()) as site, websocket(site.user("alice").client.endpoint, WORKER_PATH) as link:
        send(link, hello("w"))
        assert [type(order) for order in orders_until(link, wire.RetireRunners)] == [wire.Welcome, wire.RetireRunners]
