"""The settings in which two models differ: those that their weights were trained with."""

from typing import Any

from orchestrator.inference.model_source import ModelSource
from orchestrator.run_folder.folder import read_identity
from workers.secrets import redact
from workers.spec import flatten
from workers.storage import Folder, digest

_SECTIONS = {"task", "model", "data", "lora", "vision", "objective", "train"}
# These cannot change the weights, or are in another key's value.
_IDLE = {"train.checkpoint_every", "train.keep_checkpoints", "lora.alpha_ratio", "model.trust_remote_code"}


def differing_settings(a: ModelSource, b: ModelSource) -> dict[str, dict[str, Any]]:
    """Returns each key's values, under `a` and `b`. A model that has no run has only a few keys."""
    (first, first_contents), (second, second_contents) = _settings(a), _settings(b)
    found = {}
    for key in first | second:
        if not (a.origin and b.origin) and not (key in first and key in second):
            continue
        values = [_redacted(first.get(key)), _redacted(second.get(key))]
        contents = [first_contents.get(key, ""), second_contents.get(key, "")]
        # A file is known by its contents, and not by its path.
        if contents[0] == contents[1] if all(contents) else first.get(key) == second.get(key):
            continue
        if all(contents) and values[0] == values[1]:
            values = [f"{value} (contents {own[:8]})" for value, own in zip(values, contents, strict=True)]
        found[key] = dict(zip("ab", values, strict=True))
    return found


def _settings(source: ModelSource) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values, with numbers for `auto`, and the digests of the files that they name."""
    saved = {"data.system": source.saved.system}
    if not (origin := source.origin):
        name = {"model.name": source.model.name} if source.is_adapter else {}
        return name | saved | {"model.quantization": source.model.quantization}, {}
    spec, trial, identity = origin.spec, origin.trial, read_identity(Folder(origin.run.path))
    values = flatten(spec.model_dump(mode="json", include=_SECTIONS)) | saved
    values |= {"lora": bool(spec.lora), "train.lr": trial.lr or spec.train.lr}
    values |= {"steps": trial.steps, "training rows": origin.run.data.train_rows}
    if spec.lora:
        values["lora.alpha"] = spec.lora.effective_alpha
    contents: dict[str, str] = {}
    for key, part in sorted(identity.contents.items() if identity else ()):
        whole = ".".join(key.split(".")[:2])  # with its entries' settings, its labels and its images
        contents[whole] = digest([contents[whole], part]) if whole in contents else part
    return {key: value for key, value in values.items() if key not in _IDLE}, contents


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value
