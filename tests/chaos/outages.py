"""Stores that can be made to fail for a moment, and that lose nothing by it."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Mount:
    """A folder behind a link. In an outage the link is a loop, so that every call fails, for root too."""

    def __init__(self, folder):
        self.output, self.behind, self.environment = str(folder / "runs"), str(folder / "disk"), {}
        self._link = folder / "runs"
        (folder / "disk").mkdir()
        self._point_to(self.behind)

    def _point_to(self, target):
        (new := self._link.with_name("new-link")).symlink_to(target)
        new.replace(self._link)

    @contextmanager
    def outage(self):
        self._point_to(self._link)
        yield
        self._point_to(self.behind)

    def close(self):
        pass


class Bucket:
    """A bucket behind a proxy. In an outage the proxy drops every connection, in mid-request too."""

    def __init__(self, s3, bucket):
        self.output = self.behind = bucket
        self._down = down = threading.Event()
        server = urlsplit(s3.environment["AWS_ENDPOINT_URL"])

        class Forward(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError), socket.create_connection((server.hostname, server.port)) as store:
                    other = {store: self.request, self.request: store}
                    for end in other:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    while not down.is_set():
                        for end in select.select(list(other), [], [], 0.1)[0]:
                            if not (content := end.recv(2**16)):
                                return
                            other[end].sendall(content)

        self._proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward)
        self._proxy.daemon_threads = True
        threading.Thread(target=self._proxy.serve_forever, daemon=True).start()
        self.environment = s3.environment | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._proxy.server_address[1]}"
        }

    @contextmanager
    def outage(self):
        self._down.set()
        yield
        self._down.clear()

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()
