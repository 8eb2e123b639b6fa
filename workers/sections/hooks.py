"""The `hooks` section. Its errors quote no value, since a misplaced one may be a secret."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from workers.errors import nearest
from workers.sections.base import Section

_STATUSES = ("finished", "failed", "interrupted")
_OWNED = r"\w[\w.-]*/\w[\w.-]*"
# For each type, the key that says where it acts, that key's pattern, and how to write it.
_TARGETS = {
    "webhook": ("url_env", r"[A-Za-z_]\w*", "the name of the variable that holds its URL, such as SLACK_URL"),
    "pause_space": ("space", _OWNED, "owner/name"),
    "pause_endpoint": ("endpoint", _OWNED, "namespace/name"),
}


class Hook(Section):
    type: Literal["webhook", "pause_space", "pause_endpoint"]
    when: list[Literal["finished", "failed", "interrupted"]] = Field(default=["finished", "failed"])
    url_env: str | None = None
    space: str | None = None
    endpoint: str | None = None


def _written_hooks(entries: Any) -> Any:
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError("must be a list such as [{type: webhook, url_env: SLACK_URL}]")
    entries = [{key: value for key, value in entry.items() if value is not None} for entry in entries]
    for number, entry in enumerate(entries, 1):
        if fault := _fault(entry):
            raise ValueError(f"entry {number} {fault}")
    return entries


def _fault(entry: dict[str, Any]) -> str | None:
    if (kind := str(entry.get("type"))) not in _TARGETS:
        return f"has no known type. Use {nearest(kind, _TARGETS) or 'one of ' + ', '.join(_TARGETS)}"
    key, pattern, advice = _TARGETS[kind]
    if unknown := [name for name in entry if name not in ("type", "when", key)]:
        return f"has {unknown[0]}, which a {kind} hook does not take. It takes when, and {key}: {advice}"
    target = entry.get(key)
    is_valid = isinstance(target, str) and re.fullmatch(pattern, target)
    if not is_valid and (target is not None or kind == "webhook"):
        return f"needs {key} to be {advice}"
    when = entry.get("when", list(_STATUSES))
    if not (isinstance(when, list) and when and all(status in _STATUSES for status in when)):
        return f"needs when to be a list with any of {', '.join(_STATUSES)}"
    return None


Hooks = Annotated[list[Hook], BeforeValidator(_written_hooks)]
