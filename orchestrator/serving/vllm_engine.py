"""vLLM's own server, on a merged copy of the model, behind a Unix socket that only this user can open."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncGenerator
from pathlib import Path

import aiohttp

from orchestrator.inference.exporting import export_to, write_checked
from orchestrator.inference.model_source import ModelSource
from orchestrator.serving.engine import Decoding
from orchestrator.serving.errors import ApiError
from workers.errors import RunError, first_line
from workers.generation.completions import Prompt
from workers.model.load import DTYPES, choose_dtype
from workers.runtime.in_process import local_device
from workers.secrets import redact
from workers.sections import Compute

_KEEPER = Path(__file__).with_name("keeper.py")
_LOG_TAIL = 2000


def find_vllm() -> str | None:
    """The program may be another environment's, since vLLM pins its own PyTorch."""
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


class VllmEngine:
    name = "vllm"

    def __init__(self) -> None:
        # A socket's path may have about 100 bytes, so it cannot be under a long TMPDIR.
        folders = [tempfile.mkdtemp(prefix="orchestrator-serve-", dir=parent) for parent in (None, "/tmp")]
        self._folder, self._socket = Path(folders[0]), f"{folders[1]}/vllm.sock"
        self._key, self._log = secrets.token_hex(), tempfile.TemporaryFile()  # noqa: SIM115
        own = {"VLLM_API_KEY": self._key, "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", _KEEPER, *folders],
            env=os.environ | own,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def start(self, program: str, source: ModelSource) -> None:
        """Returns once vLLM answers."""
        dtype, model = choose_dtype(source.model, local_device(Compute())), self._folder / "model"
        dtype_name = next(name for name in DTYPES if DTYPES[name] == dtype)
        export_to(model, lambda stage: write_checked(source, stage, True, dtype_name))
        command = [program, "serve", str(model), "--uds", self._socket, "--served-model-name", "model"]
        # With the folder's own generation config, the run's max_new_tokens would cap every request.
        command += ["--dtype", str(dtype).removeprefix("torch."), "--generation-config", "vllm"]
        if source.model.trust_remote_code:
            command.append("--trust-remote-code")
        assert self._keeper.stdin
        self._keeper.stdin.write(json.dumps(command).encode() + b"\n")
        self._keeper.stdin.flush()
        while not self._is_ready():
            if failure := self.failure():
                raise RunError(failure)
            time.sleep(0.2)

    async def generate(self, prompt: Prompt, decoding: Decoding) -> AsyncGenerator[int, None]:
        body = {
            "model": "model",
            "prompt": prompt.ids,
            "max_tokens": decoding.max_new_tokens,
            "stop_token_ids": decoding.stop_ids,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "seed": prompt.seed if decoding.temperature else None,
            "stream": True,
            "return_token_ids": True,
        }
        session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(self._socket),
            headers={"Authorization": f"Bearer {self._key}"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**24,  # the first line repeats the prompt's ids
        )
        try:
            async with session, session.post("http://localhost/v1/completions", json=body) as response:
                if not response.ok:
                    status = 400 if response.status == 400 else 500
                    raise ApiError(f"vLLM refused the request: {await response.text()}", status=status)
                async for line in response.content:
                    if (event := line.removeprefix(b"data:").strip()) == b"[DONE]":
                        return
                    for token in _tokens_in(event) if line.startswith(b"data:") else []:
                        yield token
            cause = "its reply ended early"
        except aiohttp.ClientError as error:
            cause = first_line(error)
        raise ApiError(f"vLLM does not answer ({cause}).", status=503)

    def failure(self) -> str | None:
        if self._keeper.poll() is None:
            return None
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL)
        output = redact(os.pread(self._log.fileno(), _LOG_TAIL, start).decode(errors="replace")).strip()
        return f"vLLM stopped:\n{output}\nCorrect that, or use --engine transformers."

    def close(self) -> None:
        self._keeper.communicate(b"\n")  # closing would not do, if a forked process has the pipe too
        self._log.close()

    def _is_ready(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(self._socket)
                probe.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                return probe.recv(64).startswith(b"HTTP/1.1 200")
            except OSError:
                return False


def _tokens_in(event: bytes) -> list[int]:
    chunk = json.loads(event)
    if "error" in chunk:
        raise ApiError(f"vLLM failed: {json.dumps(chunk['error'])}", status=500)
    if any(choice.get("token_ids") is None for choice in chunk["choices"]):
        raise ApiError("This vLLM does not have return_token_ids. Upgrade it.", status=500)
    return [token for choice in chunk["choices"] for token in choice["token_ids"]]
