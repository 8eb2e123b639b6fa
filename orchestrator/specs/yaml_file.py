"""Parses specs and overrides as YAML 1.2, of which JSON is a subset, within the limits on their size."""

import io
import json
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from orchestrator.specs.document import Document
from orchestrator.specs.keys import holds_text
from workers import limits
from workers.errors import InputError, first_line
from workers.storage.encodings import whole_text

_TAGS = "tracking.tags."  # labels, so 1.10 and 007 are no numbers there
_TEXT, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"


class _Constructor(SafeConstructor):
    """Leaves a date as the text that was written, since YAML 1.2 has no such type."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def yaml() -> YAML:
    parser = YAML(typ="safe", pure=True)  # the C parser is YAML 1.1, where 1e-4 is text and `no` is false
    parser.Constructor = _Constructor
    parser.default_flow_style = False
    parser.representer.sort_base_mapping_type_on_output = False
    return parser


def yaml_text(tree: dict[str, Any]) -> str:
    text = io.StringIO()
    yaml().dump(tree, text)
    return text.getvalue()


def read_document(path: Path, needs: str = "model.name and data.train") -> Document:
    """Reads a file, with the line of each key. `needs` says what an empty one lacks."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.SPEC_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the spec ({error.strerror}). Check the path.") from None
    if len(content) > limits.SPEC_BYTES:
        fault = f"has more than {limits.SPEC_BYTES:,} bytes, which is the limit for a spec"
        raise InputError(f"{path} {fault}. If it is data, make a spec for it with: orchestrator init FILE")
    text, document = whole_text(str(path), content), Document({}, str(path))
    if path.suffix.lower() == ".json":
        text = text.replace("\t", " ")  # JSON is YAML, but for its tabs; none can be inside a string
    try:
        try:
            node = _composed(str(path), text)
        except YAMLError:
            node = _composed(str(path), _without_tabs(text))
        _record_places(document, node, "")
        tree = _constructed(node, "")
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path} line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or first_line(error)
        fix = "Indent with spaces, and quote text that has a colon"
        if "escape" in problem:
            fix = "Put single quotes around text that has a backslash"
        raise InputError(f"{place}: not valid YAML ({problem}). {fix}.") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no keys. A spec needs at least {needs}.")
    document.tree = tree
    return document


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """Parses `key=value` arguments. A value is read as YAML, unless its key holds text."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not re.fullmatch(r"[\w.-]+", key):
            fix = "Give the specs, then pairs such as train.lr=1e-4"
            raise InputError(f'"{argument}" is not an override. {fix}.')
        if key in overrides:
            raise InputError(f"{key} is overridden twice. Keep one.")
        try:
            if (holds_text(key) or key.startswith(_TAGS)) and text != "null":
                overrides[key] = text
            else:
                overrides[key] = _constructed(_composed(f"The value of {key}", text), key)
        except (YAMLError, ValueError, TypeError):
            raise InputError(f'The value in "{argument}" is not valid YAML. Put quotes around it.') from None
    return overrides


def check_size(place: str, tree: Any) -> None:
    """Refuses a tree of YAML nodes or of Python values that is too deep or too large."""
    waiting = [(tree, 0)]
    values, characters = 1, 0
    while waiting:
        value, depth = waiting.pop()
        if depth > limits.DEPTH:
            raise _too_deep(place)
        if isinstance(value, Node):
            value = list(chain(*value.value)) if isinstance(value, MappingNode) else value.value
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        children = value if isinstance(value, list | tuple) else ()
        values += len(children)
        characters += len(value) if isinstance(value, str) else 0
        if values > limits.SPEC_VALUES or characters > limits.SPEC_BYTES:
            most = f"{limits.SPEC_VALUES:,} values or {limits.SPEC_BYTES:,} characters"
            rule = "with its aliases written out, which is the limit for a spec"
            raise InputError(f"{place} has more than {most}, {rule}. Shorten it.")
        waiting += [(child, depth + 1) for child in children]


def _constructed(node: Any, key: str) -> Any:
    """Returns the value of a key's node, or of the whole spec's if the key is empty."""
    _keep_tags_as_written(node, key)
    return None if node is None else _as_json(yaml().constructor.construct_document(node))


def _keep_tags_as_written(node: Any, key: str) -> None:
    for at, (name, value) in enumerate(node.value if isinstance(node, MappingNode) else []):
        inner = f"{key}.{name.value}".lstrip(".")
        if inner.startswith(_TAGS) and isinstance(value, ScalarNode) and value.tag != _NULL:
            node.value[at] = name, ScalarNode(_TEXT, value.value)  # a new node, as an alias may share it
        elif _TAGS.startswith(inner):
            _keep_tags_as_written(value, inner)


def _as_json(value: Any) -> Any:
    """Copies a parsed value into JSON's types, so that aliases are written out."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return json.loads(json.dumps(value, default=str))  # which also joins an escaped surrogate pair


def _composed(place: str, text: str) -> Any:
    """Parses text into nodes and checks their size, which is safe while an alias is only a pointer."""
    try:
        node = yaml().compose(text)
    except RecursionError:
        raise _too_deep(place) from None
    check_size(place, node)
    return node


def _without_tabs(text: str) -> str:
    """Replaces the tabs that YAML forbids, but not indents among those of spaces, whose width is unknown."""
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


def _too_deep(place: str) -> InputError:
    fault = f"is nested more than {limits.DEPTH} levels deep, or contains itself"
    return InputError(f"{place} {fault}. Flatten it.")
