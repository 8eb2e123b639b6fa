"""Rules for paths that are URIs. They run before anything is read through one, or an error quotes it."""

import re
from typing import Any

from workers.sections import HUB
from workers.sections.eval_sets import SETS
from workers.spec import MODEL_FILE_KEYS, PATH_KEYS, flatten, value_at
from workers.storage import is_remote
from workers.tasks.base import Faults


def check_uris(tree: dict[str, Any]) -> Faults:
    for written_key, value in flatten(tree).items():
        if (key := written_key.removesuffix(".path")) in PATH_KEYS:
            yield from _check_value(key, value)
    for name, written in sets.items() if isinstance(sets := value_at(tree, SETS), dict) else ():
        yield from _check_value(f"{SETS}.{name}", written)


def _check_value(key: str, value: Any) -> Faults:
    is_data = key.startswith(("data.", SETS))
    if isinstance(value, list):
        for item in value:
            yield from _check_value(key, item)
    elif isinstance(value, dict):
        yield from _check_value(key, value.get("path"))
    elif isinstance(value, str) and "://" in value and not (is_data and value.startswith(HUB)):
        if key in MODEL_FILE_KEYS and key != "model.adapter":
            yield key, "is a URL. Download it, and name the copy"
        if not is_remote(value):
            hub = f", or {HUB}owner/name" if is_data else ""
            yield key, f"is a URL of a kind that is not supported. Name a path, or s3://bucket/prefix{hub}"
        if re.match(r"s3://[^/]*[:@]", value):
            yield key, "has keys in it, which would be saved with the run. Put them in the environment"
        if {"", ".", ".."} & set(value.split("/")[2:]):
            yield key, "has a part that is empty, or only dots. Write it as s3://bucket/prefix"
