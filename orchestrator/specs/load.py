"""From a file, a dict or a Spec, and overrides, to a resolved Spec."""

import copy
import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.filenames import IDENTITY, RESULT, SPEC, is_folder_of
from orchestrator.specs.errors import explain
from orchestrator.specs.inheritance import extended, inherit_from_adapter
from orchestrator.specs.rules import check_rules, check_uris
from orchestrator.specs.search_space import default_space, written_domain
from orchestrator.specs.yaml_file import Document, check_size, read_document
from workers.sections import TEMPLATES
from workers.spec import Spec, assign

SpecLike = str | os.PathLike[str] | Mapping[str, Any] | Spec

_PATHS = ("output", "data.train", "data.eval", "model.adapter", "model.chat_template")
_FOLDERS_OR_HUB_IDS = ("model.name", "model.tokenizer", "vision.encoder")


def load_spec(spec: SpecLike, overrides: Mapping[str, Any] | None = None) -> Spec:
    """Reads and checks a spec: a YAML or JSON file, a dict or a `Spec`.

    `overrides` maps dotted keys to values, such as `{"train.lr": 3e-4}`. Paths in a file are relative to
    that file; all others, to the current folder. Raises `InputError` if anything is wrong.
    """
    name = None
    check_size("The spec", [spec, overrides])
    if isinstance(spec, Spec | Mapping):
        document = Document(spec.model_dump() if isinstance(spec, Spec) else _plain(spec))
    else:
        path = Path(spec).expanduser()
        document, name = _read(path), path.stem
        if path.name == SPEC and path.with_name(IDENTITY).is_file():
            _follow_run_folder(document.tree, path.resolve().parent)
    overrides = dict(overrides or {})
    if "extends" in overrides:
        document.tree["extends"], document.places["extends"] = _plain(overrides.pop("extends")), "override"
    document = extended(document, Path.cwd(), _read)
    sweep = document.tree.get("sweep")
    widens_default = isinstance(sweep, dict) and sweep.get("space") is None
    widens_default &= not overrides.keys() & {"sweep", "sweep.space"}
    for key, value in overrides.items():
        assign(document.tree, key, _plain(value))
        document.places = {k: p for k, p in document.places.items() if not f"{k}.".startswith(f"{key}.")}
        document.places[key] = "override"
        document.places.setdefault(key.partition(".")[0], "override")
    _anchor_paths(document.tree, Path.cwd())
    check_uris(document)
    _fill_in(document, name, widens_default)
    try:
        resolved = Spec.model_validate(document.tree)
    except ValidationError as error:
        raise document.error(*explain(error)) from None
    check_rules(resolved, document)
    return resolved


def _read(path: Path, below: tuple[Path, ...] = ()) -> Document:
    """A file with all that it extends, each with its paths resolved from its own folder."""
    document, folder = read_document(path), path.absolute().parent
    _anchor_paths(document.tree, folder)
    return extended(document, folder, _read, (*below, path.resolve()))


def _follow_run_folder(tree: dict[str, Any], folder: Path) -> None:
    """A run's own spec resumes that folder, even if it has been moved or renamed."""
    tree["output"] = str(folder.parent)
    if not is_folder_of(folder.name, str(tree.get("name"))):
        tree["name"] = folder.name


def default_output() -> str:
    return _absolute(os.environ.get("ORCHESTRATOR_OUTPUT") or "runs", Path.cwd())


def _plain(value: Any) -> Any:
    """A copy, with Python's paths and tuples as the text and lists that a file would have."""
    if type(value).__module__ == "ray.tune.search.sample":
        return _plain(written_domain(value))
    if isinstance(value, Mapping) and list(value) == ["grid_search"]:
        return _plain(value["grid_search"])
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else copy.copy(value)


def _fill_in(document: Document, name: str | None, widens_default: bool) -> None:
    tree = document.tree
    model = tree.get("model")
    if isinstance(model, dict):
        if isinstance(model.get("adapter"), str):
            inherit_from_adapter(document)
        if isinstance(model.get("name"), str):
            name = name or Path(model["name"]).name
            if Path(model["name"], RESULT).exists() and Path(model["name"], "model").is_dir():
                model["name"] = str(Path(model["name"], "model"))  # a finished run of full weights
        if isinstance(run := model.get("tokenizer"), str) and Path(run, RESULT).exists():
            model["tokenizer"] = str(Path(run, "model" if Path(run, "model").is_dir() else "adapter"))
    if isinstance(sweep := tree.get("sweep"), dict) and (widens_default or sweep.get("space") is None):
        sweep["space"] = default_space(tree) | (sweep.get("space") or {})
    for key, default in {"name": (name or "").lstrip(".") or "run", "output": default_output()}.items():
        if tree.get(key) is None:
            tree[key] = default


def _anchor_paths(tree: dict[str, Any], base: Path) -> None:
    for key in _PATHS + _FOLDERS_OR_HUB_IDS:
        section, _, leaf = key.rpartition(".")
        holder = tree.get(section) if section else tree
        if isinstance(holder, dict) and (value := holder.get(leaf)):
            holder[leaf] = _anchor(key, value, base)
    for section, leaf in (("eval", "metrics"), ("objective", "rewards")):
        metrics = tree[section].get(leaf) if isinstance(tree.get(section), dict) else None
        for metric in metrics if isinstance(metrics, list) else []:
            if isinstance(metric, dict) and isinstance(function := metric.get("function"), str):
                file, colon, name = function.rpartition(":")
                metric["function"] = (
                    _absolute(file, base) + colon + name if file.endswith(".py") else function
                )


def _anchor(key: str, value: Any, base: Path) -> Any:
    if isinstance(value, list):
        return [_anchor(key, one, base) for one in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _anchor(key, value["path"], base)}
    if not (value and isinstance(value, str)) or (key, value) == ("model.chat_template", "none"):
        return value
    if key == "model.chat_template" and value in TEMPLATES and not (base / value).is_file():
        return value
    if key in _FOLDERS_OR_HUB_IDS and not value.startswith((".", "~")) and not (base / value).is_dir():
        return value
    if key.startswith("data.") and glob.has_magic(value) and not (base / value).exists():
        base = Path(glob.escape(str(base)))  # brackets in the folder's name are not part of the pattern
    return _absolute(value, base)


def _absolute(path: str, base: Path) -> str:
    return path.rstrip("/") if "://" in path else os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111 (which leaves ~name alone)
