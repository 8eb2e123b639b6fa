"""Rules for paths that are URIs. They run before anything is read through one, or an error quotes it."""

import re
from collections.abc import Iterator
from typing import Any

from workers.sections import HUB
from workers.spec import MODEL_FILE_KEYS, PATH_KEYS, flatten
from workers.storage import is_remote
from workers.tasks.base import Faults


def check_uris(tree: dict[str, Any]) -> Faults:
    for written_key, value in flatten(tree).items():
        if (key := written_key.removesuffix(".path")) in PATH_KEYS:
            for uri in _uris(value):
                yield from _check_uri(key, uri)


def _uris(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _uris(item)
    elif isinstance(value, dict):
        yield from _uris(value.get("path"))
    elif isinstance(value, str) and "://" in value:
        yield value


def _check_uri(key: str, uri: str) -> Faults:
    is_data = key.startswith("data.")
    if is_data and uri.startswith(HUB):
        return
    if key in MODEL_FILE_KEYS and key != "model.adapter":
        yield key, "is a URL. Download it, and name the copy"
    if not is_remote(uri):
        hub = f", or {HUB}owner/name" if is_data else ""
        yield key, f"is a URL of a kind that is not supported. Name a path, or s3://bucket/prefix{hub}"
    if re.match(r"s3://[^/]*[:@]", uri):
        yield key, "has keys in it, which would be saved with the run. Put them in the environment"
    if {"", ".", ".."} & set(uri.split("/")[2:]):
        yield key, "has a part that is empty, or only dots. Write it as s3://bucket/prefix"
