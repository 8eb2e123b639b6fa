"""Fingerprints of files and values."""

import hashlib
import json
from pathlib import Path
from typing import Any

from workers.storage.folder import opened


def file_digest(path: str | Path) -> str:
    found = hashlib.sha256()
    with opened(str(path)) as file:
        while chunk := file.read(2**23):
            found.update(chunk)
    return found.hexdigest()


def folder_digest(folder: Path) -> str:
    """Of a model, adapter or tokenizer. Notes, specs and data that lie beside it do not count."""
    ignored = (".md", ".yaml", ".yml", ".csv", ".jsonl", ".log")
    files = [f for f in folder.iterdir() if f.is_file() and f.name[0] != "." and f.suffix not in ignored]
    return digest({file.name: file_digest(file) for file in files})


def digest(value: Any) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hashed(*parts: Any) -> int:
    """A number of 60 bits, to seed or to order by."""
    return int(digest(parts)[:15], 16)
