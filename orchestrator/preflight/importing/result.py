"""What an import returns, and the text of the spec that it writes."""

import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.preflight.importing.config import ImportedKey
from orchestrator.preflight.importing.draft import Draft
from orchestrator.preflight.init_spec import as_yaml, relative_to
from orchestrator.specs.keys import fields
from orchestrator.text import printable

_WIDTH = 110
_PATH_KEYS = ("model.name", "model.tokenizer", "model.adapter", "model.chat_template", "path", "function")


@dataclass(frozen=True, repr=False)
class ImportedSpec:
    """A spec that was written from another tool's config."""

    path: Path
    tool: str
    template: Path | None  # the chat template that was written beside it
    keys: list[ImportedKey]  # every key of the config
    notes: list[str]  # what will differ from that tool's run, and what was assumed

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"path": str(self.path), "template": self.template and str(self.template)}

    def __repr__(self) -> str:
        written = " and ".join(str(path) for path in (self.path, self.template) if path)
        lines = [f"Wrote {written} from a config of {self.tool}.", *_account(self.keys), *_review(self.notes)]
        return "\n".join(lines)


def spec_text(draft: Draft, result: ImportedSpec) -> str:
    """The spec, with where each value came from, and the account of the other tool's keys below it."""
    heading = f"Imported from {draft.path.name}, a config of {result.tool}. Paths are relative to this file."
    lines = [f"# {line}".rstrip() for line in [*_wrapped(heading, ""), *_review(result.notes)]]
    opened: list[str] = []
    for key in sorted(draft.settings, key=list(fields()).index):
        *parents, name = key.split(".")
        lines += [""] if not parents or parents[:1] != opened[:1] else []
        lines += [
            f"{'  ' * at}{part}:" for at, part in enumerate(parents) if opened[: at + 1] != parents[: at + 1]
        ]
        opened, indent = parents, "  " * len(parents)
        value, comment = _relative(key, draft.settings[key], result.path), _comment(draft, key, result.keys)
        if isinstance(value, list) and isinstance(value[0], dict):
            lines += [f"{indent}{name}:  # {comment}", *(f"{indent}  - {as_yaml(item)}" for item in value)]
        else:
            lines.append(f"{indent}{name}: {as_yaml(value)}  # {comment}")
    return "\n".join([*lines, *(f"# {line}" if line else "" for line in _account(result.keys)), ""])


def sources_of(key: str, keys: list[ImportedKey]) -> list[str]:
    """The other tool's keys that were carried over to a key of the spec, without those inside sections."""
    found = [imported.key for imported in keys if imported.ours == key]
    return [name for name in found if not any(name.startswith(f"{other}.") for other in found)]


def _comment(draft: Draft, key: str, keys: list[ImportedKey]) -> str:
    origin = f"from {', '.join(names)}" if (names := sources_of(key, keys)) else ""
    parts = [part for part in (origin, draft.comments.get(key)) if part]
    return _one_line(": ".join(parts) or f"{draft.config.tool}'s default")


def _relative(key: str, value: Any, target: Path) -> Any:
    if isinstance(value, list):
        return [_relative(key, item, target) for item in value]
    if isinstance(value, dict) and key.startswith(("data.", "objective.")):
        return {name: _relative(name, item, target) for name, item in value.items()}
    return relative_to(target, value) if key in _PATH_KEYS and isinstance(value, str) else value


def _account(keys: list[ImportedKey]) -> list[str]:
    lines = []
    for status in ("carried over", "not needed"):
        groups: dict[str, list[str]] = {}
        for imported in keys:
            if imported.status == status:
                groups.setdefault(imported.ours or imported.reason, []).append(imported.key)
        lines += ["", f"{status.capitalize()}:"] if groups else []
        for text, names in groups.items():
            ending = f" → {text}" if status == "carried over" else f": {text}."
            lines += _wrapped(", ".join(names) + ending, "  ")
    return lines


def _review(notes: list[str]) -> list[str]:
    return ["", "To review:", *(line for note in notes for line in _wrapped(note, "  "))]


def _wrapped(text: str, indent: str) -> list[str]:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(
        _one_line(text), _WIDTH - 2, initial_indent=indent, subsequent_indent=indent * 2, **options
    )


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
