"""Requests and WebSockets over TLS with any token or none, and with nothing checked before they are sent."""

import json
from contextlib import closing
from http.client import HTTPConnection

import msgspec
from msgspec.structs import replace
from websockets.sync.client import unix_connect

from taskyard.model.messages import wire
from taskyard.model.messages.endpoint import parse_endpoint
from taskyard.model.resources import Load, Offer
from taskyard.transport.dialling import dial
from tests.rig import PATIENCE_SECONDS


def with_token(join, token, **changes):
    return replace(parse_endpoint(join), token=token, **changes)


def ask(endpoint, method, path, body=None, headers=None):
    """The status and the body. One that is not bytes is sent as JSON."""
    with closing(HTTPConnection("taskyard")) as connection:
        connection.sock = dial(endpoint)
        connection.sock.settimeout(PATIENCE_SECONDS)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, path, data, endpoint.headers() | (headers or {}))
        with connection.getresponse() as answer:
            return answer.status, answer.read()


def websocket(endpoint, path):
    return unix_connect(sock=dial(endpoint), uri=f"ws://t{path}", additional_headers=endpoint.headers(), proxy=None)


def send(link, message):
    link.send(msgspec.msgpack.encode(message))


def receive(link, kind):
    frame = link.recv(PATIENCE_SECONDS)
    if isinstance(frame, str):
        return msgspec.json.decode(frame, type=wire.Dismissal)
    return msgspec.msgpack.decode(frame, type=kind)


def orders_until(link, kind):
    orders = [receive(link, wire.Order)]
    while not isinstance(orders[-1], kind):
        orders.append(receive(link, wire.Order))
    return orders


def hello(name, **changes):
    said = wire.Hello(
        offer=Offer(name=name, host="h", capacity=name, cpus=4000, mem_bytes=2**30, max_tasks=100),
        load=Load(memory_percent=1, free_disk_bytes=2**40),
        journal_id=name,
        journal_whole=True,
        boot_id="b",
        store_id=None,
        running=[],
        ended=[],
    )
    return replace(said, **changes)
