"""Fingerprints of files and values."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

from workers.storage.folder import opened


def file_digest(path: str | Path) -> str:
    with opened(str(path)) as file:  # buffered, since to an object store each read is a request
        return hashlib.file_digest(io.BufferedReader(file, 2**23), "sha256").hexdigest()


def folder_digest(folder: Path) -> str:
    """Hashes a model, adapter or tokenizer. Notes, specs and data that lie beside it do not count."""
    ignored = (".md", ".yaml", ".yml", ".csv", ".jsonl", ".log")
    files = [f for f in folder.iterdir() if f.is_file() and f.name[0] != "." and f.suffix not in ignored]
    return digest({file.name: file_digest(file) for file in files})


def digest(value: Any) -> str:
    """Hashes anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hashed(*parts: Any) -> int:
    """Hashes the parts to a number of 60 bits, to seed or to order by."""
    return int(digest(parts)[:15], 16)
