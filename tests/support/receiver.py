"""An HTTP server on loopback that keeps what it is sent."""

import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Call = namedtuple("Call", "method path body authorization")


class Receiver(ThreadingHTTPServer):
    """`statuses` has the next answers for a path, after which it answers 200. None is no answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.statuses, self.answer = [], {}, {}
        self.headers = {}  # of every answer
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def posts(self):
        return [call for call in self.calls if call.method == "POST"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.calls.append(Call(self.command, self.path, body, self.headers.get("Authorization")))
        status = (self.server.statuses.get(self.path) or [200]).pop(0)
        if status is None:
            self.server.closing.wait()
            return
        self.send_response(status)
        for name, value in ({"Location": "/elsewhere"} | self.server.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
