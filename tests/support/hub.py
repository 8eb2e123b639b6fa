"""A stand-in for the Hugging Face Hub on loopback, with the routes that its client calls."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by repository and revision: the commit's id and its files
        self.tokens = {}  # of private repositories
        self.paths = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def commit(self, repository, files):
        files = {name: one.encode() if isinstance(one, str) else one for name, one in files.items()}
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repository, "main"] = self.commits[repository, sha] = sha, files
        return sha


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(path := unquote(urlsplit(self.path).path))
        route = re.fullmatch(r"/api/datasets/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>.+))?", path)
        route = route or re.fullmatch(r"/datasets/(?P<repo>.+)/resolve/(?P<revision>\w+)/(?P<file>.+)", path)
        found = route and self.server.commits.get((route["repo"], route["revision"] or "main"))
        token = route and self.server.tokens.get(route["repo"])
        if not found or (token and self.headers["Authorization"] != f"Bearer {token}"):
            return self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        sha, files = found
        if name := route.groupdict().get("file"):
            headers = {"X-Repo-Commit": sha, "ETag": hashlib.sha1(files[name]).hexdigest()}
            return self._answer(200, files[name], headers)
        about = {"id": route["repo"], "sha": sha, "siblings": [{"rfilename": name} for name in files]}
        about |= {"cardData": next(yaml.safe_load_all(files["README.md"]))} if "README.md" in files else {}
        return self._answer(200, json.dumps(about).encode(), {})

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
