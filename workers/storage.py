"""Folders reached through `pyarrow.fs`, whose files appear whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs

from workers.errors import InputError

PARTIAL = ".partial-"


@dataclass(frozen=True)
class Folder:
    path: str

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def filesystem(self) -> fs.FileSystem:
        return fs.LocalFileSystem()

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def has(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(self.file(name)).type != fs.FileType.NotFound)

    def names(self) -> list[str]:
        """What is in the folder, without unfinished writes."""
        return [name for name in self._entries() if not name.startswith(PARTIAL)]

    def create(self) -> None:
        self.filesystem.create_dir(self.path)

    def delete(self) -> None:
        if self.filesystem.get_file_info(self.path).type == fs.FileType.Directory:
            self.filesystem.delete_dir(self.path)

    def discard(self) -> None:
        """Deletes as much as it can, even while others write here."""
        shutil.rmtree(self.path, ignore_errors=True)

    def delete_unfinished(self) -> None:
        """Clears the staged folders that a killed writer left."""
        for name in self._entries():
            if name.startswith(PARTIAL):
                (self / name).delete()

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_stream(self.file(name), compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, content: bytes) -> None:
        self.create()
        partial = self.file(PARTIAL + uuid.uuid4().hex)
        try:
            with self.filesystem.open_output_stream(partial, compression=None) as stream:
                stream.write(content)
            _flush(Path(partial))
            self.filesystem.move(partial, self.file(name))
        finally:
            Path(partial).unlink(missing_ok=True)

    def read_json(self, name: str, newest_format: int) -> dict[str, Any]:
        """Reads a file stamped with a `format`, and refuses one from a later release."""
        content: dict[str, Any] = json.loads(self.read(name))
        if content["format"] > newest_format:
            raise InputError(
                f"{self.file(name)} has format {content['format']}, and this release reads up to "
                f"{newest_format}. Upgrade lora-orchestrator."
            )
        return content

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields an empty local folder, which takes this folder's place once the block succeeds."""
        stage = Path(self.path).with_name(PARTIAL + uuid.uuid4().hex)
        stage.mkdir(parents=True)
        try:
            yield stage
            for file in files_under(stage):
                _flush(file)
            self.delete()
            self.filesystem.move(str(stage), self.path)
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    def copy_to(self, local: Path) -> None:
        fs.copy_files(self.path, str(local), self.filesystem, fs.LocalFileSystem())

    def _entries(self) -> list[str]:
        selector = fs.FileSelector(self.path, allow_not_found=True)
        return sorted(info.base_name for info in self.filesystem.get_file_info(selector))


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _flush(path: Path) -> None:
    """Without this, a power cut can keep a rename and lose the contents."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
