"""`extends`: a spec that says only how it differs from another."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.specs.document import Document
from workers.spec import assign

# Half of one of these and half of another would make a mapping that nobody wrote.
_REPLACED_WHOLE = (
    "data.columns",
    "data.format",
    "data.train",
    "data.eval",
    "sweep.space",
    "model.chat_template_kwargs",
)


def extended(
    document: Document,
    folder: Path,
    read: Callable[[Path, tuple[Path, ...]], Document],
    below: tuple[Path, ...] = (),
) -> Document:
    """The document laid over the one that it extends. `below` are the files that led here."""
    if (name := document.tree.pop("extends", None)) is None:
        return document
    if not isinstance(name, str):
        raise document.error("extends", "extends must be the path of one spec, such as base.yaml.")
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise document.error("extends", f"extends names {path}, which is not a file. Check the path.")
    if path.resolve() in below:
        raise document.error("extends", f"extends names {path}, which leads back here. Break the circle.")
    base = read(path, below)
    base.tree.pop("name", None)
    if isinstance(tracking := base.tree.get("tracking"), dict):
        tracking.pop("register", None)
        own = document.tree.get("tracking")
        if not (isinstance(own, dict) and own.get("register")):
            tracking.pop("alias", None)
    if isinstance(hub := base.tree.get("hub"), dict):
        hub.pop("repo", None)
        own = document.tree.get("hub")
        if not (isinstance(own, dict) and own.get("repo")):
            del base.tree["hub"]
    return Document(_merged(base.tree, document.tree, ""), document.origin, base.places | document.places)


def _merged(base: dict[str, Any], own: dict[str, Any], prefix: str) -> dict[str, Any]:
    merged = dict(base)
    for name, value in own.items():
        if prefix in ("lora.", "train.") and "." not in name:
            assign({prefix[:-1]: merged}, prefix + name, value)  # which displaces the base's rival key
    for name, value in own.items():
        sections = isinstance(value, dict) and isinstance(base.get(name), dict)
        whole = not sections or prefix + name in _REPLACED_WHOLE
        if sections and prefix + name == "model.init":  # another architecture has other sizes
            whole = value.get("architecture") not in (None, base[name].get("architecture"))
        merged[name] = value if whole else _merged(base[name], value, f"{prefix}{name}.")
    return merged
