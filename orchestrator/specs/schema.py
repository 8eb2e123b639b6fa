"""The JSON Schema of a spec as it is written, which is looser than a resolved one."""

from typing import Any

from orchestrator.specs.keys import searchable
from workers.metrics import METRICS
from workers.sections import TEMPLATES
from workers.spec import Spec

_TEXT, _NULL = {"type": "string"}, {"type": "null"}


def spec_schema() -> dict[str, Any]:
    schema = Spec.model_json_schema()
    sections = schema["$defs"]
    # Any key may come from the spec that this one extends.
    for section in (schema, *(sections[name] for name in ("Init", "Data", "Metric", "Reward"))):
        del section["required"]
    schema |= {"title": "LoRA Orchestrator job", "description": "See docs/spec.md."}
    schema |= {"if": {"required": ["extends"]}, "else": {"required": ["model", "data"]}}
    schema["properties"] |= {key: {"anyOf": [_TEXT, _NULL]} for key in ("name", "extends", "output")}

    ends = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    scales = _only(dict.fromkeys(("log", "uniform", "int"), ends))
    sections["Range"] = scales | {"minProperties": 1, "maxProperties": 1}
    domain = {"anyOf": [{"type": "array", "minItems": 1}, {"$ref": "#/$defs/Range"}]}
    sections["Sweep"]["properties"]["space"] = {"anyOf": [_only(dict.fromkeys(searchable(), domain)), _NULL]}
    built_in = {"enum": [name for name in METRICS if name != "regex"]}
    sections |= {entry: {"anyOf": [built_in, sections[entry]]} for entry in ("Metric", "Reward")}
    sections["Model"]["properties"]["chat_template"]["anyOf"].insert(0, {"enum": [*TEMPLATES, "none"]})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def _only(keys: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": keys, "additionalProperties": False}
