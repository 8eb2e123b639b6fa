"""The answers so far, in a hidden folder beside the output, from which a killed command goes on."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orchestrator.inference.table_files import check_output, writing
from workers.errors import InputError
from workers.storage import PARTIAL

_SUFFIX = ".answers"

Window = list[dict[str, Any] | None]  # None for a row that gets no answer


@contextmanager
def locked_folder(target: Path) -> Iterator[Path]:
    """Yields the output's folder of answers. It is removed, unless the block fails and it has some."""
    folder = target.with_name(f".{target.name}.partial")
    with ExitStack() as held:
        with writing(target):
            try:
                held.enter_context(FileLock(folder / "lock", timeout=0))
            except Timeout:
                cause = f"Another command is writing {target}"
                raise InputError(f"{cause}. Let it finish, or name another file.") from None
            for unfinished in folder.glob(f"{PARTIAL}*"):
                unfinished.unlink()
        is_done = False
        try:
            check_output(target)  # which another command may have finished since the first look
            yield folder
            is_done = True
        finally:
            if is_done or not any(folder.glob(f"*{_SUFFIX}")):
                shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class SavedAnswers:
    """A line of JSON for each window of rows, in a file that is named for all that the answers depend on."""

    folder: Path
    fingerprint: str

    @property
    def _file(self) -> Path:
        return self.folder / (self.fingerprint + _SUFFIX)

    @property
    def has_others(self) -> bool:
        return any(file != self._file for file in self.folder.glob(f"*{_SUFFIX}"))

    def recover(self) -> int:
        """Cuts off what a kill or a power cut left of a line, and counts the rows before that."""
        if not self._file.exists():
            return 0
        rows = size = 0
        with writing(self._file), self._file.open("r+b") as file:
            for line in file:
                try:
                    rows += len(json.loads(line[: line.index(b"\n")]))
                except ValueError:
                    break
                size += len(line)
            file.truncate(size)
        return rows

    def append(self, window: Window) -> None:
        with writing(self._file), self._file.open("ab") as file:
            file.write(json.dumps(window).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def answers(self) -> Iterator[dict[str, Any]]:
        with self._file.open("rb") as file:
            for line in file:
                yield from (answer or {} for answer in json.loads(line))
