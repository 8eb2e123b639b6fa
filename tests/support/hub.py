"""A stand-in for the Hugging Face Hub on loopback, with the routes that its client calls."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

WRITER, READER = "hf_planted_writer", "hf_planted_reader"
# Fine-grained tokens, and what each may do in the repositories of `me`.
FINE_WRITER, FINE_READER = "hf_planted_fine_writer", "hf_planted_fine_reader"
_PERMISSIONS = {FINE_WRITER: ["repo.content.read", "repo.write"], FINE_READER: ["repo.content.read"]}
_REPO = r"(?P<repo>[^/]+/[^/]+)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by repository and revision: the commit's id and its files
        self.tokens = {}  # of private repositories
        self.gated = {}  # by repository: why its files are refused
        self.titles = {}  # by repository and file: of the last commit that changed it
        self.paths = []
        self.messages = []  # of the commits that were pushed
        self.large = {}  # by SHA-256
        self.on_commit = lambda: None  # may wait, or return a status to fail with

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def commit(self, repository, files, title="Upload folder using huggingface_hub"):
        files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        before = self.commits.get((repository, "main"), (None, {}))[1]
        self.titles |= {(repository, name): title for name in files if files[name] != before.get(name)}
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repository, "main"] = self.commits[repository, sha] = sha, files
        return sha

    def files(self, repository):
        return self.commits[repository, "main"][1]


def _object_id(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(path := unquote(urlsplit(self.path).path))
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        routes = {
            r"/api/whoami-v2": self.whoami,
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": self.validate,
            rf"/api/models/{_REPO}/preupload/main": self.preupload,
            rf"/api/models/{_REPO}/commit/main": self.take_commit,
            rf"/{_REPO}\.git/info/lfs/objects/batch": self.batch,
            r"/large": self.take_large,
            rf"/api/models/{_REPO}/auth-check/write": self.may_write,
            rf"/api/(?:datasets|models)/{_REPO}/tree/(?P<revision>\w+)(?:/.*)?": self.tree,
            rf"/api/(?:datasets|models)/{_REPO}(?:/revision/(?P<revision>.+))?": self.about,
            rf"(?:/datasets)?/{_REPO}/resolve/(?P<revision>\w+)/(?P<name>.+)": self.download,
        }
        for pattern, action in routes.items():
            if match := re.fullmatch(pattern, path):
                values = match.groupdict()
                if "repo" in values and not self.find(values["repo"], values.pop("revision", None)):
                    break
                return self.answer(*action(**values))
        return self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_PUT = do_GET

    def find(self, repo, revision):
        self.sha, self.files = self.server.commits.get((repo, revision or "main"), (None, None))
        owners = self.server.tokens.get(repo, self.token)
        return self.sha and (self.token == owners or (owners == WRITER and self.token in _PERMISSIONS))

    def whoami(self):
        token = {"role": {WRITER: "write", READER: "read"}.get(self.token)}
        if self.token in _PERMISSIONS:
            scope = {"entity": {"type": "user", "name": "me"}, "permissions": _PERMISSIONS[self.token]}
            token = {"role": "fineGrained", "fineGrained": {"global": [], "scoped": [scope]}}
        return 200 if token["role"] else 401, {"name": "me", "orgs": [], "auth": {"accessToken": token}}

    def may_write(self, repo):
        if self.token in (WRITER, FINE_WRITER):
            return 200, {}
        return 403, {}, {"X-Error-Message": "This token has no write permission here"}

    def create(self):
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        if self.token not in (WRITER, FINE_WRITER):
            return 403, {}
        if not (exists := (repo, "main") in self.server.commits):
            self.server.commit(repo, {".gitattributes": ""})
            self.server.tokens |= {repo: WRITER} if request.get("visibility") == "private" else {}
        return 409 if exists else 200, {"url": f"{self.server.url}/{repo}"}

    def validate(self):
        header = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        return 400 if header.get("base_model", "").startswith("/") else 200, {}

    def preupload(self, repo):
        def mode(name):
            known = {"oid": _object_id(name, self.files[name])} if name in self.files else {}
            kind = "lfs" if name.endswith(".safetensors") else "regular"
            return {"path": name, "uploadMode": kind, "shouldIgnore": False} | known

        return 200, {"files": [mode(file["path"]) for file in json.loads(self.body)["files"]]}

    def batch(self, repo):
        actions = {"actions": {"upload": {"href": f"{self.server.url}/large"}}}
        return 200, {"objects": [entry | actions for entry in json.loads(self.body)["objects"]]}

    def take_large(self):
        self.server.large[hashlib.sha256(self.body).hexdigest()] = self.body
        return 200, {}

    def take_commit(self, repo):
        if status := 403 if self.token not in (WRITER, FINE_WRITER) else self.server.on_commit():
            return status, {}
        files, (header, *lines) = dict(self.files), map(json.loads, self.body.splitlines())
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                is_large = kind == "lfsFile"
                files[value["path"]] = (
                    self.server.large[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
        self.server.messages.append(header["value"]["summary"])
        sha = self.server.commit(repo, files, self.server.messages[-1])
        return 200, {"commitUrl": f"{self.server.url}/{repo}/commit/{sha}", "commitOid": sha}

    def tree(self, repo):
        sizes = {name: len(content) for name, content in self.files.items() if self.path.count("/") == 6}
        commit = {"id": self.sha, "date": "2026-01-01T00:00:00.000Z"}
        return 200, [
            {"type": "file", "path": name, "size": size, "oid": _object_id(name, self.files[name])}
            | {"lastCommit": commit | {"title": self.server.titles[repo, name]}}
            for name, size in sizes.items()
        ]

    def about(self, repo):
        about = {"id": repo, "sha": self.sha, "private": repo in self.server.tokens}
        about["siblings"] = [{"rfilename": name} for name in self.files]
        for entry in about["siblings"]:
            if (name := entry["rfilename"]).endswith(".safetensors") and "blobs=" in self.path:
                content = self.files[name]
                entry["lfs"] = {"size": len(content), "sha256": _object_id(name, content), "pointerSize": 130}
        if self.files.get("README.md", b"").startswith(b"---"):
            about["cardData"] = next(yaml.safe_load_all(self.files["README.md"]))
        return 200, about

    def download(self, repo, name):
        if repo in self.server.gated:
            return 403, {}, {"X-Error-Code": "GatedRepo", "X-Error-Message": self.server.gated[repo]}
        if name not in self.files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.sha}
        return 200, self.files[name], {"X-Repo-Commit": self.sha, "ETag": _object_id(name, self.files[name])}

    def answer(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
