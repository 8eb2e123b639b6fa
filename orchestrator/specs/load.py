"""Resolves a file, a dict or a `Spec`, with its overrides, into a checked `Spec`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.filenames import IDENTITY, RESULT, SPEC, is_folder_of
from orchestrator.specs.adapter import inherit_from_adapter
from orchestrator.specs.document import Document, anchored, plain
from orchestrator.specs.errors import explain
from orchestrator.specs.functions import pickle_functions
from orchestrator.specs.keys import leaves
from orchestrator.specs.rules import check_rules
from orchestrator.specs.rules.uris import check_uris
from orchestrator.specs.search_space import default_space
from orchestrator.specs.yaml_file import check_size, read_document
from workers.sections import TEMPLATES
from workers.sections.eval_sets import SETS, with_path
from workers.sections.evaluation import FUNCTION_FILES, METRIC_KEYS
from workers.sections.sweep import default_search
from workers.spec import (
    PATH_KEYS,
    PRETRAINED_KEYS,
    Spec,
    assign,
    drop_alternatives,
    lookup,
    value_at,
    without,
)

SpecLike = str | os.PathLike[str] | Mapping[str, Any] | Spec
# Half of one of these and half of another would make a mapping that nobody wrote.
_REPLACED_WHOLE = {f"data.{name}" for name in ("columns", "format", "train", "eval")}
_REPLACED_WHOLE |= {"sweep.space", "model.chat_template_kwargs"}


def load_spec(spec: SpecLike, overrides: Mapping[str, Any] | None = None) -> Spec:
    """Reads and checks a spec: a YAML or JSON file, a dict or a `Spec`.

    `overrides` maps dotted keys to values, such as `{"train.lr": 3e-4}`. Paths in a file are relative to
    that file; all others, to the current folder. Raises `InputError` if anything is wrong.
    """
    name = None
    check_size("The spec", [spec, overrides])
    if isinstance(spec, Spec | Mapping):
        document = Document(
            without(spec.model_dump(), spec.defaults) if isinstance(spec, Spec) else plain(spec)
        )
    else:
        path = Path(spec).expanduser()
        document, name = _read(path), path.stem
        if path.name == SPEC and path.with_name(IDENTITY).is_file():
            folder = path.resolve().parent  # a run's own spec resumes it, even if it was moved or renamed
            document.tree["output"] = str(folder.parent)
            if not is_folder_of(folder.name, str(document.tree.get("name"))):
                document.tree["name"] = folder.name
    overrides = dict(overrides or {})
    if "extends" in overrides:
        document.override({"extends": overrides.pop("extends")})
    document = _extended(document, Path.cwd())
    # Overrides of single searched keys add to the default space, if the spec relies on that.
    sweep = document.tree.get("sweep")
    keeps_default_space = isinstance(sweep, dict) and sweep.get("space") is None
    keeps_default_space &= not overrides.keys() & {"sweep", "sweep.space"}
    _anchor_sets(document.tree, Path.cwd())  # so that an override adds a key to a set that is only a path
    document.override(overrides)
    _anchor_paths(document.tree, Path.cwd())
    pickle_functions(document.tree)
    document.raise_first(check_uris(document.tree))
    _fill_in(document, name)
    left_out = [key for key in leaves() if not lookup(document.tree, key)]
    if isinstance(sweep := document.tree.get("sweep"), dict):
        sweep.setdefault("search", default_search(sweep))
        if keeps_default_space or sweep.get("space") is None:
            sweep["space"] = default_space(document.tree) | (sweep.get("space") or {})
    try:
        resolved = Spec.model_validate(document.tree)
    except ValidationError as error:
        raise document.error(*explain(error)) from None
    check_rules(resolved, document)
    tree = resolved.model_dump(mode="json")
    return resolved.marking_defaults({key: value for key in left_out for value in lookup(tree, key)})


def default_output() -> str:
    return str(anchored(os.environ.get("ORCHESTRATOR_OUTPUT") or "runs", Path.cwd()))


def _read(path: Path, visited: tuple[Path, ...] = ()) -> Document:
    """Reads a file and all that it extends, resolving the paths in each from its own folder."""
    document, folder = read_document(path), path.absolute().parent
    _anchor_paths(document.tree, folder)
    return _extended(document, folder, (*visited, path.resolve()))


def _extended(document: Document, folder: Path, visited: tuple[Path, ...] = ()) -> Document:
    """Takes `extends` out of a document, and merges the rest over the file that it names."""
    if (name := document.tree.pop("extends", None)) is None:
        return document
    if not isinstance(name, str):
        raise document.error("extends", "extends must be the path of one spec, such as base.yaml.")
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise document.error("extends", f"extends names {path}, which is not a file. Check the path.")
    if path.resolve() in visited:
        raise document.error("extends", f"extends names {path}, which leads back here. Break the circle.")
    return laid_over(_read(path, visited), document)


def _anchor_paths(tree: dict[str, Any], base: Path) -> None:
    for key in PATH_KEYS:
        if (value := value_at(tree, key)) and _is_path(key, value, base):
            assign(tree, key, anchored(value, base, may_be_glob=key.startswith("data.")))
    _anchor_sets(tree, base)
    for key in METRIC_KEYS:
        metrics = value_at(tree, key)
        for metric in metrics if isinstance(metrics, list) else []:
            if isinstance(function := value_at(metric, "function"), str):
                file, _, name = function.rpartition(":")
                if file.endswith(FUNCTION_FILES):
                    metric["function"] = f"{anchored(file, base)}:{name}"


def _anchor_sets(tree: dict[str, Any], base: Path) -> None:
    if isinstance(sets := value_at(tree, SETS), dict):
        sets |= {name: anchored(with_path(written), base, may_be_glob=True) for name, written in sets.items()}


def _is_path(key: str, value: Any, base: Path) -> bool:
    """Whether a value is a path, and not a Hub id or the name of a built-in chat template."""
    if key in PRETRAINED_KEYS:
        return isinstance(value, str) and (value.startswith((".", "~")) or (base / value).is_dir())
    if key == "model.chat_template":
        return (base / value).is_file() if value in TEMPLATES else bool(value != "none")
    return True


def _fill_in(document: Document, name: str | None) -> None:
    """Fills in the keys that come from files or from the environment."""
    tree = document.tree
    if isinstance(value_at(tree, "model.adapter"), str):
        inherit_from_adapter(document)
    # A finished run stands for the folder of its weights.
    if isinstance(model := value_at(tree, "model.name"), str):
        name = name or Path(model).name
        if Path(model, RESULT).exists() and Path(model, "model").is_dir():
            assign(tree, "model.name", str(Path(model, "model")))
    if isinstance(run := value_at(tree, "model.tokenizer"), str) and Path(run, RESULT).exists():
        assign(tree, "model.tokenizer", str(Path(run, "model" if Path(run, "model").is_dir() else "adapter")))
    for key, default in {"name": (name or "").lstrip(".") or "run", "output": default_output()}.items():
        if tree.get(key) is None:
            tree[key] = default


def laid_over(base: Document, document: Document) -> Document:
    """Merges a document over its base. The names that the base publishes under are not inherited."""
    base.tree.pop("name", None)
    if isinstance(tracking := base.tree.get("tracking"), dict):
        tracking.pop("register", None)
        if not value_at(document.tree, "tracking.register"):
            tracking.pop("alias", None)
    if isinstance(base.tree.get("hub"), dict) and not value_at(document.tree, "hub.repo"):
        del base.tree["hub"]
    return Document(_merged(base.tree, document.tree, ""), document.origin, base.places | document.places)


def _merged(base: dict[str, Any], own: dict[str, Any], prefix: str) -> dict[str, Any]:
    merged = dict(base)
    for name, value in own.items():
        drop_alternatives(merged, f"{prefix}{name}", value)
    for name, value in own.items():
        key, inherited = f"{prefix}{name}", base.get(name)
        is_whole = key in _REPLACED_WHOLE or prefix == f"{SETS}."
        if isinstance(value, dict) and isinstance(inherited, dict) and not is_whole:
            is_same_architecture = value.get("architecture") in (None, inherited.get("architecture"))
            if key != "model.init" or is_same_architecture:  # another one has other sizes
                value = _merged(inherited, value, f"{key}.")
        merged[name] = value
    return merged
