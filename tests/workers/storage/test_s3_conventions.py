"""Regions, certificates, large files and broken reads, against a stand-in that can misbehave."""

import re
import ssl
import subprocess
import threading
import time
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest
import torch

from workers.errors import StoreError
from workers.storage import Folder, opened, tensors

CONTENT = b"0123456789" * 10


class Store(BaseHTTPRequestHandler):
    """Has one object, `file`, and throws uploads away."""

    def do_GET(self):
        if "partNumber" in self.path:
            time.sleep(0.1)  # slower than the disk, as a network is
            self.server.memory.append(pa.total_allocated_bytes())
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        while self.headers["Transfer-Encoding"] and self.rfile.read(int(self.rfile.readline(), 16) + 2)[2:]:
            pass
        if f"/{self.server.region}/s3/" not in self.headers["Authorization"]:
            return self.answer(301, headers={"x-amz-bucket-region": self.server.region})
        if self.command == "POST":
            root = f"{'Complete' if 'uploadId' in self.path else 'Initiate'}MultipartUploadResult"
            return self.answer(200, f"<{root}><UploadId>id</UploadId><ETag>tag</ETag></{root}>".encode())
        if self.command == "PUT":
            self.server.parts.append(int(self.headers["X-Amz-Decoded-Content-Length"]))
            return self.answer(200, headers={"ETag": "tag"})
        if "list-type" in self.path:
            return self.answer(200, b"<ListBucketResult></ListBucketResult>")
        if not self.path.endswith("/file"):
            return self.answer(403 if self.path.count("/") == 1 else 404)  # the keys are for a prefix only
        if self.command == "HEAD":
            return self.answer(200, CONTENT)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        return self.answer(self.server.read_status, CONTENT[first : last + 1])

    do_HEAD = do_PUT = do_POST = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: self.server.cut])

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        server.region, server.read_status, server.cut = "us-east-1", 206, None
        server.memory, server.parts = [], []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        variables = {"ENDPOINT_URL": f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"}
        variables |= {
            "REGION": "us-east-1",
            "ACCESS_KEY_ID": "a",
            "SECRET_ACCESS_KEY": "b",
            "MAX_ATTEMPTS": "1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def store(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


def test_the_buckets_region_wins_over_the_configured_one(store):
    store.region = "eu-north-1"
    assert Folder("s3://elsewhere/runs").read("file") == CONTENT


def test_a_private_certificate_authority_is_trusted_once_it_is_named(monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=store"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    with serving(monkeypatch, tls):
        with pytest.raises(StoreError, match="certificate"):
            Folder("s3://private/runs").read("file")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        assert Folder("s3://private/runs").read("file") == CONTENT


def test_an_upload_holds_a_few_parts_in_memory_whatever_its_size(store):
    before, size = pa.total_allocated_bytes(), 125 * 2**20
    with Folder("s3://large/runs/step").staged() as stage, (stage / "weights").open("wb") as file:
        file.truncate(size)
    assert sum(store.parts) == size and 0 < max(store.memory) - before < 60 * 2**20


@pytest.mark.parametrize(("status", "cut"), [(503, None), (403, None), (206, 3)])
@pytest.mark.parametrize("reader", [lambda file: file.read(), zipfile.ZipFile], ids=["plain", "zipfile"])
def test_a_read_that_breaks_off_is_the_stores_fault_whoever_reads(store, status, cut, reader):
    with pytest.raises(zipfile.BadZipFile), opened("s3://flaky/runs/file") as file:
        zipfile.ZipFile(file)
    with pytest.raises(StoreError, match="file cannot be reached"), opened("s3://flaky/runs/file") as file:
        store.read_status, store.cut = status, cut
        reader(file)
    with pytest.raises(FileNotFoundError):
        Folder("s3://flaky/runs").read("missing")


def test_tensors_past_a_shards_size_go_on_in_further_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "MAX_SHARD_BYTES", 100)
    state = {f"moment{size}": torch.rand(size) for size in (40, 10, 11, 12)}
    tensors.save_shards(state, path := tmp_path / "optimizer.safetensors")
    assert [name.removesuffix(".safetensors") for name in Folder(str(tmp_path)).names()] == [
        "optimizer-00002",
        "optimizer-00003",
        "optimizer",
    ]
    torch.testing.assert_close(tensors.load_shards(path), state, rtol=0, atol=0)
