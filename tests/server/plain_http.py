"""Requests as another program would make them, with nothing checked before they are sent."""

import json
from contextlib import closing
from http.client import HTTPConnection

from taskyard.model.protocol import API
from taskyard.system.home import connect


def ask(rig, method, path, body=None, headers=None):
    """The status and the decoded answer. A body that is not bytes is sent as JSON."""
    with closing(HTTPConnection("taskyard")) as connection:
        connection.sock = connect(rig.home.socket)
        connection.sock.settimeout(60)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method, API + path, data, headers or {})
        answer = connection.getresponse()
        return answer.status, json.loads(answer.read())


def get(rig, path):
    """The status and the text of a route outside the API."""
    with closing(HTTPConnection("taskyard")) as connection:
        connection.sock = connect(rig.home.socket)
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
