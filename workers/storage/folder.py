"""Folders on a disk or in S3, whose files appear whole or not at all."""

import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from workers.errors import InputError, StoreError, first_line
from workers.storage import s3

PARTIAL = ".partial-"
_CHUNK_BYTES = 10 * 2**20  # one part of an upload
_PARTS_IN_FLIGHT = 4


def is_remote(path: str) -> bool:
    return path.startswith(s3.SCHEME)


@contextmanager
def _filesystem(path: str) -> Iterator[tuple[fs.FileSystem, str]]:
    """Yields a file system and the path in it. An outage is no `OSError`, so none takes it for damage."""
    if "\0" in path:
        fix = "In YAML, put single quotes around text that has a backslash"
        raise InputError(f"{path!r} has a NUL character, which no path may have. {fix}.")
    if not is_remote(path):
        yield fs.LocalFileSystem(), path
        return
    inner = path.removeprefix(s3.SCHEME)
    system, earlier = None, sys.exception()
    try:
        yield (system := s3.client(inner.partition("/")[0])), inner
    except Exception as error:
        if not (fault := _failed_request(error, earlier) if system else error):
            raise
        cause = f"{path} cannot be reached ({first_line(fault).rpartition('AWS Error ')[2]})"
        resumes = "A run goes on from its last checkpoint when it is started again"
        raise StoreError(f"{cause}. Check the bucket, the keys and AWS_ENDPOINT_URL. {resumes}.") from None


def _failed_request(error: BaseException | None, earlier: BaseException | None) -> BaseException | None:
    """Finds the store's own error behind one such as zipfile's, which takes a failed read for a bad file."""
    while error and error is not earlier and not isinstance(error, StoreError):
        if "AWS Error" in str(error):
            return error
        error = error.__context__
    return None


def info(path: str) -> fs.FileInfo:
    with _filesystem(path) as (system, inner):
        return system.get_file_info(inner)


def exists(path: str) -> bool:
    return bool(info(path).type != fs.FileType.NotFound)


def is_folder(path: str) -> bool:
    return bool(info(path).type == fs.FileType.Directory)


@contextmanager
def opened(path: str) -> Iterator[pa.NativeFile]:
    with _filesystem(path) as (system, inner), system.open_input_file(inner) as file:
        yield file


@dataclass(frozen=True)
class Folder:
    path: str
    fence: str | None = field(default=None, compare=False)  # a file whose presence forbids changes here

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.path}/{name}", self.fence)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        above = self.path.rpartition("/")[0]
        return Folder(self.path if f"{above}/" == s3.SCHEME else above or "/")

    @property
    def is_remote(self) -> bool:
        return is_remote(self.path)

    @property
    def on_disk(self) -> Path:
        """The local folder for its logs and databases, which an object store cannot hold."""
        if not self.is_remote:
            return Path(self.path)
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        return Path(state, "lora-orchestrator", self.path.removeprefix(s3.SCHEME))

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def has(self, name: str) -> bool:
        return exists(self.file(name))

    def names(self) -> list[str]:
        """Lists the folder, without unfinished writes."""
        if self.is_remote:
            names = [entry.base_name for entry in self.entries()]
        else:  # Arrow would leave out a broken link, which may stand for missing data
            names = [path.name for path in Path(self.path).iterdir()] if Path(self.path).exists() else []
        return sorted(name for name in names if not name.startswith(PARTIAL))

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        with _filesystem(self.path) as (system, inner):
            return list(system.get_file_info(fs.FileSelector(inner, True, recursive)))

    def create(self) -> None:
        if not self.is_remote:
            Path(self.path).mkdir(parents=True, exist_ok=True)

    def delete(self) -> None:
        if is_folder(self.path):
            self._check_fence()
            # Some stores go on listing a folder for a while after it was emptied.
            with suppress(FileNotFoundError), _filesystem(self.path) as (system, inner):
                system.delete_dir(inner)

    def discard(self) -> None:
        """Deletes as much as it can, even while others write here."""
        if self.is_remote:
            with suppress(OSError, StoreError):
                self.delete()
        else:
            shutil.rmtree(self.path, ignore_errors=True)

    def delete_unfinished(self) -> None:
        """Clears the staged folders that a killed writer left."""
        for entry in self.entries():
            if entry.base_name.startswith(PARTIAL):
                (self / entry.base_name).delete()

    def remove(self, name: str) -> None:
        self._check_fence()
        with suppress(FileNotFoundError), _filesystem(self.file(name)) as (system, inner):
            system.delete_file(inner)

    def read(self, name: str) -> bytes:
        with opened(self.file(name)) as file:
            return bytes(file.read())

    def write(self, name: str, content: bytes) -> None:
        if self.is_remote:
            self._check_fence()
            with _filesystem(self.file(name)) as (system, key), system.open_output_stream(key, None) as file:
                file.write(content)
            return
        self.create()
        partial = Path(self.file(PARTIAL + uuid.uuid4().hex))
        try:
            partial.write_bytes(content)
            _flush(partial)
            partial.replace(self.file(name))
        finally:
            partial.unlink(missing_ok=True)

    def read_json(self, name: str, newest_format: int) -> dict[str, Any]:
        """Reads a file stamped with a `format`, and refuses one from a later release."""
        try:
            content: dict[str, Any] = json.loads(self.read(name))
        except ValueError:  # an object is sized and read in two requests, and may be replaced in between
            content = json.loads(self.read(name))
        if content["format"] > newest_format:
            cause = f"has format {content['format']}, and this release reads up to {newest_format}"
            raise InputError(f"{self.file(name)} {cause}. Upgrade lora-orchestrator.")
        return content

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())

    @contextmanager
    def staged(self, seal: str | None = None) -> Iterator[Path]:
        """Yields an empty local folder, which takes this folder's place once the block succeeds.

        An object store cannot rename, so there the file `seal` goes first and comes last.
        """
        beside = tempfile.gettempdir() if self.is_remote else self.parent.path
        stage = Path(beside, PARTIAL + uuid.uuid4().hex)
        stage.mkdir(parents=True)
        try:
            yield stage
            if self.is_remote:
                self._replace_by_upload(stage, seal)
                return
            for file in files_under(stage):
                _flush(file)
            self.delete()
            stage.rename(self.path)
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        """Yields the folder on a disk, to be read: itself, or a copy that lasts for the block."""
        if not self.is_remote:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as copy:
            self.copy_to(Path(copy))
            yield Path(copy)

    def copy_to(self, local: Path) -> None:
        local.mkdir(parents=True, exist_ok=True)
        with _filesystem(self.path) as (system, inner):
            fs.copy_files(
                inner, str(local), system, fs.LocalFileSystem(), chunk_size=_CHUNK_BYTES, use_threads=False
            )

    def _check_fence(self) -> None:
        if self.fence and exists(self.fence):
            cause = "Another driver has taken this run over, while this one was silent"
            raise StoreError(f"{cause}. Let it go on.")

    def _replace_by_upload(self, stage: Path, seal: str | None) -> None:
        self._check_fence()
        if is_folder(self.path):
            if seal:
                self.remove(seal)
            self.delete()
        for file in sorted(files_under(stage), key=lambda file: file == stage / str(seal)):
            _upload(file, self.file(file.relative_to(stage).as_posix()))


def _upload(file: Path, uri: str) -> None:
    with (
        file.open("rb") as source,
        _filesystem(uri) as (system, key),
        system.open_output_stream(key, None) as target,
    ):
        for number, chunk in enumerate(iter(lambda: source.read(_CHUNK_BYTES), b""), 1):
            target.write(chunk)
            if number % _PARTS_IN_FLIGHT == 0:
                target.flush()  # or Arrow would queue the whole file in memory


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _flush(path: Path) -> None:
    """Syncs a file, or a power cut could keep its rename and lose its contents."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
