"""A spec as it was written: YAML 1.2 or JSON, with the line of each key."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node
from ruamel.yaml.error import YAMLError

from orchestrator.specs.keys import holds_text
from workers import limits
from workers.errors import InputError, first_line
from workers.storage.encodings import whole_text


@dataclass
class Document:
    tree: dict[str, Any]
    origin: str = ""
    places: dict[str, str] = field(default_factory=dict)  # dotted key → "job.yaml line 3"

    def error(self, key: str, message: str) -> InputError:
        """An error placed at the key, or else at the nearest section that was written."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        place = self.places.get(key, self.origin)
        return InputError(f"{place}: {message}" if place else message)


def yaml() -> YAML:
    parser = YAML(typ="safe", pure=True)  # the C parser is YAML 1.1, where 1e-4 is text and `no` is false
    parser.default_flow_style = False
    parser.representer.sort_base_mapping_type_on_output = False
    return parser


def read_document(path: Path, needs: str = "model.name and data.train") -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(limits.SPEC_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the spec ({error.strerror}). Check the path.") from None
    if len(content) > limits.SPEC_BYTES:
        raise InputError(
            f"{path} has more than {limits.SPEC_BYTES:,} bytes, which is the limit for a spec. "
            "If it is data, make a spec for it with: orchestrator init FILE"
        )
    text, document = whole_text(str(path), content), Document({}, str(path))
    if path.suffix.lower() == ".json":
        text = text.replace("\t", " ")  # JSON is YAML, but for its tabs; none can be inside a string
    try:
        try:
            node = _composed(str(path), text)
        except YAMLError:
            node = _composed(str(path), text := _without_tabs(text))
        _record_places(document, node, "")
        tree = yaml().load(text)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path} line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or first_line(error)
        fix = (
            "Put single quotes around text that has a backslash"
            if "escape" in problem
            else "Indent with spaces, and quote text that has a colon"
        )
        raise InputError(f"{place}: not valid YAML ({problem}). {fix}.") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no keys. A spec needs at least {needs}.")
    document.tree = _as_json(tree)
    return document


def _as_json(value: Any) -> Any:
    """Dates stay text, and aliases become copies."""
    if isinstance(value, dict):
        return {key if isinstance(key, str) else str(key): _as_json(item) for key, item in value.items()}
    return (
        [_as_json(item) for item in value]
        if isinstance(value, list)
        else json.loads(json.dumps(value, default=str))
    )


def _composed(place: str, text: str) -> Any:
    """Its nodes, in which an alias is still only a pointer."""
    try:
        node = yaml().compose(text)
    except RecursionError:
        raise too_deep(place) from None
    check_size(place, node)
    return node


def _without_tabs(text: str) -> str:
    """YAML forbids them. Among indents of spaces, nobody knows how wide a tab was meant to be."""
    if not re.search(r"(?m)^ +[^\s#]", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    text = re.sub(r"(?m)^([ -]*[\w.]+:| *-)[ \t]*\t", r"\1 ", text)
    return re.sub(r"(?m)(?<!\t)\t+(?=#|$)", " ", text)


def _record_places(document: Document, node: Any, prefix: str) -> None:
    for name, value in node.value if isinstance(node, MappingNode) else []:
        key, place = f"{prefix}{name.value}", f"{document.origin} line {name.start_mark.line + 1}"
        if key in document.places:
            first = document.places[key].removeprefix(f"{document.origin} ")
            raise InputError(f"{place}: {key} is set again, after {first}. Keep one.")
        document.places[key] = place
        _record_places(document, value, f"{key}.")


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """`key=value` arguments. A value is read as YAML, unless its key holds text."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not re.fullmatch(r"[\w.-]+", key):
            raise InputError(
                f'"{argument}" is not an override. Give the specs, then pairs such as train.lr=1e-4.'
            )
        if key in overrides:
            raise InputError(f"{key} is overridden twice. Keep one.")
        try:
            if holds_text(key) and text != "null":
                overrides[key] = text
            else:
                _composed(f"The value of {key}", text)
                overrides[key] = yaml().load(text)
        except (YAMLError, ValueError, TypeError):
            raise InputError(f'The value in "{argument}" is not valid YAML. Put quotes around it.') from None
    return overrides


def check_size(place: str, tree: Any) -> None:
    """Of YAML's nodes, or of Python's values."""
    waiting, values, characters = [(tree, 0)], 1, 0
    while waiting:
        value, depth = waiting.pop()
        if depth > limits.DEPTH:
            raise too_deep(place)
        if isinstance(value, Node):
            value = list(chain(*value.value)) if isinstance(value, MappingNode) else value.value
        inside = [*value, *value.values()] if isinstance(value, Mapping) else value
        characters += len(value) if isinstance(value, str) else 0
        values += len(inside) if isinstance(inside, list | tuple) else 0
        if values > limits.SPEC_VALUES or characters > limits.SPEC_BYTES:
            raise InputError(
                f"{place} has more than {limits.SPEC_VALUES:,} values or {limits.SPEC_BYTES:,} characters, "
                "with its aliases written out, which is the limit for a spec. Shorten it."
            )
        waiting += [(one, depth + 1) for one in inside] if isinstance(inside, list | tuple) else []


def too_deep(place: str) -> InputError:
    return InputError(
        f"{place} is nested more than {limits.DEPTH} levels deep, or contains itself. Flatten it."
    )
