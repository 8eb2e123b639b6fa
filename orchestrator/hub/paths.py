"""Cuts the local paths and bucket names in what is pushed down to file names."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

from orchestrator.specs.yaml_file import yaml_text
from workers.spec import Spec

_PATH = re.compile(r"(/|~/|\.\.?/)[^/\s]|s3://")
# The keys whose values are text for the model, which may begin with a slash as `/no_think` does.
_TEXT_KEYS = re.compile(
    r"system|.*format|.*columns|reply_.*fix|pattern|chat_template_kwargs|.*_tokens?(_decoder)?"
)


def spec_without_paths(spec: Spec) -> bytes:
    """Returns spec.yaml. It also lacks `tracking` and `hooks`, which name the user's own servers."""
    tree = spec.with_params({"output": "runs", "tracking": {}, "hooks": []}).model_dump()
    cut = _cut(tree)
    cut["eval"]["sets"] = {name: _cut(own) for name, own in tree["eval"]["sets"].items()}  # whatever its name
    return yaml_text(cut).encode()


def config_without_paths(content: bytes) -> bytes:
    """Returns a JSON file of transformers or PEFT, which keep whatever keys the base's files had."""
    config = json.loads(content)
    cut = _cut(config)
    return content if cut == config else json.dumps(cut, indent=2).encode()


def _cut(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if _TEXT_KEYS.fullmatch(key) else _cut(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_cut, value))
    if isinstance(value, str) and _PATH.match(value):
        return PurePosixPath(re.sub(r"^s3://[^/]*", "", value)).name or "."
    return value
