"""Mock receivers of notifications, which listen on loopback: one for webhooks, and one for mail."""

import email
import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.rig import until


class _Receiver:
    """Serves on a thread of its own while it is used as a context manager."""

    def __init__(self, server):
        self._server, self.port = server, server.server_address[1]
        server.receiver, server.daemon_threads = self, True
        server.handle_error = lambda *arguments: None  # a sender may be killed in the middle of a request
        self.messages = []

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def wait_for(self, count):
        until(lambda: len(self.messages) >= count, f"{count} messages")
        return self.messages


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        hook, body = self.server.receiver, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hook.requests.append((self.path, dict(self.headers)))
        status = hook.status()
        if status == 200:
            hook.messages.append(json.loads(body))
        self.send_response(status)
        self.send_header("Location", hook.redirect_to)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class Webhook(_Receiver):
    """Keeps every request in `requests`, and the JSON of those that it accepts in `messages`."""

    def __init__(self, address="127.0.0.1"):
        super().__init__(ThreadingHTTPServer((address, 0), _Hook))
        self.address = f"{address}:{self.port}"
        self.url = f"http://{self.address}/hook"
        self.requests = []
        self.status = lambda: 200
        self.redirect_to = self.url

    def events(self):
        return [(message["job"], message["event"]) for message in self.messages]


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        recipients = []
        self.wfile.write(b"220 mock\r\n")
        for line in self.rfile:
            verb = line[:4].upper()
            if verb == b"RCPT":
                recipients.append(line.decode().partition("<")[2].partition(">")[0])
            elif verb == b"DATA":
                self.wfile.write(b"354 go on\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                letter = email.message_from_bytes(data, policy=email.policy.default)
                self.server.receiver.messages.append(
                    (recipients, letter["Subject"], letter.get_body(["plain"]).get_content())
                )
                recipients = []
            self.wfile.write(b"221 bye\r\n" if verb == b"QUIT" else b"250 ok\r\n")


class MailServer(_Receiver):
    """Keeps the recipients, subject and text of each mail in `messages`."""

    def __init__(self):
        super().__init__(socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Smtp))
        self.url = f"mailto://127.0.0.1:{self.port}?smtp=127.0.0.1&mode=insecure&from=yard@lab.invalid"
