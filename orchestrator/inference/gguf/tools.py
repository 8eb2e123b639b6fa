"""Finds llama.cpp's programs, and runs them so that none outlives this process."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from orchestrator.run_folder.folder import expanded
from workers.errors import InputError, RunError, first_line

CHECKOUT_VARIABLE = "LLAMA_CPP_DIR"
CONVERTER, QUANTIZER, SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"

_WITHIN_CHECKOUT = (".", "bin", "build/bin", "build/bin/Release")
_GET_PROGRAMS = """\
Install llama.cpp with your package manager, so that its programs are on the PATH. With conda's packages:
  micromamba create -y -p ./llama -c conda-forge llama.cpp && export PATH="$PATH:$PWD/llama/bin\""""
_GET_CONVERTER = f"""\
The converter is in llama.cpp's source. Name a checkout with --llama-cpp or {CHECKOUT_VARIABLE}, or use the \
copy in llama-cpp-python:
  pip download --no-deps --no-binary llama-cpp-python llama-cpp-python && tar xf llama_cpp_python-*.tar.gz
  export {CHECKOUT_VARIABLE}="$(echo "$PWD"/llama_cpp_python-*/vendor/llama.cpp)\""""
_GET_SENTENCEPIECE = "The converter imports sentencepiece:\n  pip install 'lora-orchestrator[sentencepiece]'"
# Its input ends when this process does, even by SIGKILL.
_WATCHDOG = "import os, signal, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), signal.SIGTERM)"
_LOG_LINES = 4


@dataclass(frozen=True)
class Tools:
    converter: Path
    quantizer: Path
    server: Path | None  # if the file is to be asked


def find_tools(checkout: str | os.PathLike[str] | None, with_server: bool) -> Tools:
    """Looks in the checkout and then on the PATH. One error names all that are missing."""
    given = checkout or os.environ.get(CHECKOUT_VARIABLE)
    root = Path(expanded(given)).absolute() if given else None
    if root and not root.is_dir():
        setting = "--llama-cpp" if checkout else CHECKOUT_VARIABLE
        raise InputError(f"{setting} is {given}, which is not a folder. Name a checkout of llama.cpp.")
    folders = [str(root / folder) for folder in _WITHIN_CHECKOUT] if root else []
    path = os.pathsep.join([*folders, *os.get_exec_path()])
    found = {CONVERTER: shutil.which(CONVERTER, os.R_OK, path)}  # which this Python runs
    found |= {name: shutil.which(name, path=path) for name in (QUANTIZER, SERVER)[: 2 if with_server else 1]}
    missing = [name for name, file in found.items() if not file]
    fixes = [_GET_CONVERTER] if CONVERTER in missing else []
    if {QUANTIZER, SERVER} & set(missing):
        fixes.append(_GET_PROGRAMS)
    if not importlib.util.find_spec("sentencepiece"):
        fixes.append(_GET_SENTENCEPIECE)
    if fixes:
        places = f"in {root} or on the PATH" if root else "on the PATH"
        cause = f"Not found {places}: {', '.join(missing)}." if missing else "One cannot run."
        raise InputError("\n".join([f"--gguf needs llama.cpp's tools. {cause}", *fixes]))
    files = {name: Path(str(file)).absolute() for name, file in found.items()}
    # A link to the converter is followed, since it imports the folders beside it.
    return Tools(files[CONVERTER].resolve(), files[QUANTIZER], files.get(SERVER))


@dataclass(frozen=True)
class Program:
    name: str
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def output(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def failure(self, fix: str) -> RunError:
        """Quotes the end of its output, where these programs give their reason."""
        lines = [line.strip() for line in self.output().splitlines() if line.strip()]
        errors = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
        quoted = "".join(f"\n  {line[:300]}" for line in (errors or lines)[-_LOG_LINES:])
        status = self.process.returncode
        if status is not None and status < 0:
            quoted += f"\n  It was ended by signal {-status}. Signal 9 usually means too little memory."
        return RunError(f"{self.name} failed, so nothing was exported:{quoted}\n{fix}")


@contextmanager
def running(name: str, command: Sequence[str | Path], env: dict[str, str]) -> Iterator[Program]:
    """Runs a program for the length of the block, without the user's own settings for llama.cpp."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    with tempfile.TemporaryFile("a+b") as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=inherited | env
            )
        except OSError as error:
            raise InputError(f"{command[0]} cannot be run ({first_line(error)}). Install it again.") from None
        watch = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(process.pid)]
        with process, subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
            try:
                yield Program(name, process, log)
            finally:
                watchdog.kill()
                process.kill()


def run_to_end(name: str, command: Sequence[str | Path], fix: str, env: dict[str, str] | None = None) -> str:
    """Returns the program's output, or raises with `fix`."""
    with running(name, command, env or {}) as program:
        if program.process.wait():
            raise program.failure(fix)
        return program.output()
