"""Turns pydantic's findings into a message for each key, with the value, the rule and the fix."""

import json
import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.specs.keys import fields, set_fields, suggestion
from orchestrator.specs.peers import options_for

_FOREIGN_KEYS = 4  # so many of other tools' keys at the top suggest that the whole file is theirs
_IMPORT = (
    "If this is a config of Axolotl, LLaMA-Factory or TRL, import it with: orchestrator init --from FILE"
)
_RULES = {  # by pydantic's error type, where its own message would not do
    "model_type": "a section of keys",
    "dict_type": "a section of keys",
    "string_type": "text",
    "bool_type": "true or false",
    "string_too_short": "filled in",
    "too_short": "of length {min_length} or more",
    "too_long": "of length {max_length} or less",
}
_EXAMPLES = {
    "model": "{name: HuggingFaceTB/SmolLM2-135M-Instruct}",
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.init": "{architecture: llama, config: {hidden_size: 512, num_hidden_layers: 8}}",
    "model.init.architecture": "llama",
    "objective.rewards": "[numeric_match]",
    "objective.token_weights": "{numeric: 3, structural: 2}",
    "objective.self_critical": "{weight: 0.3}",
    "data": "{train: train.csv}",
    "data.train": "train.csv",
    "data.columns": "{prompt: question, completion: answer}",
    "data.train.path": "train.csv",
    "data.eval.path": "eval.csv",
    "data.format": '{prompt: "{title}: {body}"}',
    "eval.metrics": "[exact_match]",
    "lora": "{r: 16}",
    "lora.targets": "[q_proj, v_proj]",
    "sweep.space": "{train.lr: [1e-4, 1e-3]}",
}


def explain_all(error: ValidationError) -> list[tuple[str, str]]:
    """Returns each key at fault with its message, the unknown keys first."""
    unknown: dict[str, str] = {}
    by_key: dict[str, list[ErrorDetails]] = {}
    for finding in error.errors():
        if finding["type"] == "extra_forbidden":
            key = ".".join(part for part in finding["loc"] if isinstance(part, str))
            unknown[key] = _unknown(key)
        else:
            by_key.setdefault(_key(finding), []).append(finding)
    faults = list(unknown.items())
    for key, findings in by_key.items():
        # A key that is missing because it is misspelt is one fault. So is a section with a fault inside.
        is_misspelt = findings[0]["type"] == "missing" and any(f" {key}" in text for text in unknown.values())
        if not (is_misspelt or any(other.startswith(f"{key}.") for other in (*unknown, *by_key))):
            faults.append(_invalid(key, findings))
    if sum(bool(options_for(key)) for key in unknown) >= _FOREIGN_KEYS:
        faults.append(("", _IMPORT))
    return faults


def explain(error: ValidationError) -> tuple[str, str]:
    """Returns the first key at fault, and the message for it."""
    return explain_all(error)[0]


def _unknown(key: str) -> str:
    if key in fields(entries=True):
        return f"{key} is written as one key. Nest it, with each part on its own indented line."
    known = [*fields(entries=key.startswith(("data.train.", "data.eval."))), "extends"]
    return f"{_visible(key)} is not a spec key. {suggestion(key, [*set_fields(key)] or known)}"


def _invalid(key: str, options: list[ErrorDetails]) -> tuple[str, str]:
    first = options[0]
    if first["type"] == "missing":
        return key, f"{key} is required. {_example(key)}".rstrip()
    if first["type"] == "value_error":
        return key, f"{key} {first['ctx']['error']}."
    # Of a union's options, the one that got past the type check has the rule that matters.
    if any("constrained-float" in finding["loc"] for finding in options):  # whose rule covers whole numbers
        options = [finding for finding in options if "constrained-int" not in finding["loc"]]
    own = [finding for finding in options if not finding["type"].endswith("_type")][:2] or options
    if all(finding["type"] == "literal_error" for finding in own):
        own = options
    rules = " or ".join(dict.fromkeys(_rule(finding) for finding in own))
    value = own[0]["input"]
    quote = own[0]["type"] == "string_type" and isinstance(value, int | float)
    verb = "has" if isinstance(own[0]["loc"][-1], int) else "is"
    fix = "Put quotes around it." if quote else _example(key)
    return key, f"{key} {verb} {shown(value)}, but must be {rules}. {fix}".rstrip()


def shown(value: Any) -> str:
    """A value as a message quotes it: as JSON, and cut short."""
    text = _visible(json.dumps(value, default=repr, ensure_ascii=False))
    return text if len(text) <= 60 else text[:59] + "…"


def _visible(text: str) -> str:
    """Spells out a no-break space, as copied from a web page, which looks like any other."""
    return text.replace("\xa0", "<no-break space>")


def _key(finding: ErrorDetails) -> str:
    """The location without list indexes and the names of union options."""
    parts = [part for part in finding["loc"] if isinstance(part, str)]
    if parts[:2] == ["sweep", "space"]:
        return ".".join(parts[:3])
    known = {*fields(entries=True), *set_fields(".".join(parts))}
    if parts[:2] == ["eval", "sets"]:
        known.add(".".join(parts[:3]))
    while parts and ".".join(parts) not in known:
        parts.pop()
    return ".".join(parts)


def _rule(finding: ErrorDetails) -> str:
    if finding["type"] in _RULES:
        return _RULES[finding["type"]].format(**finding.get("ctx", {}))
    rule = finding["msg"].removeprefix("Input should be ")
    return rule.replace("a valid integer", "a whole number").replace("a valid ", "a ")


def _example(key: str) -> str:
    known = set_fields(key) or fields()
    default = known[key].default if key in known else None
    if re.fullmatch(r"eval\.sets\.[^.]+(\.path)?", key):
        return f"For example, {key.split('.')[2]}: {{path: general.jsonl}}"
    if key in _EXAMPLES:
        return f"For example, {key.rpartition('.')[2]}: {_EXAMPLES[key]}"
    if key == "sweep.metric":
        return "Leave it out for the task's default."
    if isinstance(default, str | int | float | list):
        return f"Leave it out for the default, {shown(default)}."
    return "Correct it, or leave it out."
