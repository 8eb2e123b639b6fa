"""`extends`: a spec that says only how it differs from another."""

from typing import Any

from orchestrator.specs.document import Document
from workers.spec import drop_alternatives, value_at

# Half of one of these and half of another would make a mapping that nobody wrote.
_REPLACED_WHOLE = {f"data.{name}" for name in ("columns", "format", "train", "eval")}
_REPLACED_WHOLE |= {"sweep.space", "model.chat_template_kwargs"}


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
        if isinstance(value, dict) and isinstance(inherited, dict) and key not in _REPLACED_WHOLE:
            is_same_architecture = value.get("architecture") in (None, inherited.get("architecture"))
            if key != "model.init" or is_same_architecture:  # another one has other sizes
                value = _merged(inherited, value, f"{key}.")
        merged[name] = value
    return merged
