"""Jinja that goes before a chat template: a run's date, and an export's defaults.

Since it is part of the template's text, it holds wherever the tokenizer is saved, and in any server.
"""

import json
import re
from collections.abc import Callable
from datetime import date
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_END = "{#- The template itself follows. #}\n"
_DATE = re.compile(r"\{#- Today is fixed at ([\d-]{10})\. #\}\n.*?\n" + re.escape(_END), re.DOTALL)
_DEFAULTS_START = "{#- What the model was trained with, unless the caller gives something else. #}\n"
_DEFAULTS = re.compile(re.escape(_DEFAULTS_START) + r".*?\n" + re.escape(_END), re.DOTALL)
_DIRECTIVE = re.compile(r"(?<!\{)%[-_^0]?[A-Za-z]")

# A system prompt is content parts if the caller's messages are, as a processor and some servers make them.
_SYSTEM = """\
{%- if messages[0]["role"] not in ["system", "developer"] %}
    {%- set default_system = TEXT %}
    {%- if messages[0]["content"] is not string %}
        {%- set default_system = [{"type": "text", "text": default_system}] %}
    {%- endif %}
    {%- set messages = [{"role": "system", "content": default_system}] + messages %}
{%- endif %}
"""
_TOOLS = """\
{%- if tools is not defined or tools is none %}
    {%- set tools = TOOLS %}
{%- elif not tools %}
    {%- set tools = none %}
{%- endif %}
"""
# It has no loop over a message's parts, from which vLLM would conclude that the template wants parts.
_FORMAT = """\
{%- set around = PIECES %}
{%- set formatted = namespace(turns=[], turn=none, is_done=false) %}
{%- for given in messages %}
    {%- set formatted.turn = given %}
    {%- if given["role"] == "user" and given["content"] %}
        {%- set body = given["content"] %}
        {%- set typed = body if body is string else body[-1]["text"] | default("") %}
        {%- set formatted.is_done = typed.startswith(around[0]) and typed.endswith(around[-1]) %}
        {%- for piece in around %}
            {%- set formatted.is_done = formatted.is_done and piece in typed %}
        {%- endfor %}
        {%- if typed and not formatted.is_done %}
            {%- set whole = around | join(typed) %}
            {%- set content = whole if body is string else body[:-1] + [{"type": "text", "text": whole}] %}
            {%- set formatted.turn = {"role": "user", "content": content} %}
        {%- endif %}
    {%- endif %}
    {%- set formatted.turns = formatted.turns + [formatted.turn] %}
{%- endfor %}
{%- set messages = formatted.turns %}
"""


def fix_date(tokenizer: "PreTrainedTokenizerBase", day: str | None) -> None:
    """Has `strftime_now` give midnight of `day`: by default the day that it gives already, or else today."""
    fixed = date.fromisoformat(day or get_fixed_date(tokenizer) or date.today().isoformat())
    options = json.dumps(tokenizer.init_kwargs.get("chat_template_kwargs", {}))  # which may have a format

    def dated(template: str) -> str:
        if "strftime_now" not in (template := _DATE.sub("", template)):
            return template
        directives = sorted({"%Y", "%m", "%d", *_DIRECTIVE.findall(template + options)})
        filters = "".join(f' | replace("{code}", {_literal(fixed.strftime(code))})' for code in directives)
        macro = "{%- macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
        return f"{{#- Today is fixed at {fixed}. #}}\n{macro}{_END}{template}"

    tokenizer.chat_template = _each(tokenizer.chat_template, dated)


def get_fixed_date(tokenizer: "PreTrainedTokenizerBase") -> str | None:
    templates = tokenizer.chat_template
    found = _DATE.search("".join(templates.values()) if isinstance(templates, dict) else templates or "")
    return found[1] if found else None


def with_defaults(
    tokenizer: "PreTrainedTokenizerBase", system: str | None, tools: list[Any], prompt_format: list[str]
) -> Any:
    """The tokenizer's template or templates, made to apply these and its `chat_template_kwargs`."""
    preamble = ""
    for name, value in tokenizer.init_kwargs.get("chat_template_kwargs", {}).items():
        if name.isidentifier():  # else no template can read it
            is_absent = f"{name} is not defined or {name} is none"
            preamble += f"{{%- if {is_absent} %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
    parts = (_TOOLS, "TOOLS", tools), (_FORMAT, "PIECES", prompt_format), (_SYSTEM, "TEXT", system)
    preamble += "".join(part.replace(name, _literal(value)) for part, name, value in parts if value)
    templates = tokenizer.chat_template
    if tools and isinstance(templates, dict) and "tool_use" in templates:  # picked only if tools are passed
        templates = templates | {"default": templates["tool_use"]}
    return _each(templates, lambda text: _DEFAULTS_START + preamble + _END + text) if preamble else templates


def remove_defaults(tokenizer: "PreTrainedTokenizerBase") -> None:
    """Gives an export's tokenizer its plain template back, so that a row is rendered as its spec says."""
    tokenizer.chat_template = _each(tokenizer.chat_template, lambda text: _DEFAULTS.sub("", text))


def _each(templates: str | dict[str, str] | None, change: Callable[[str], str]) -> Any:
    if isinstance(templates, dict):
        return {name: change(text) for name, text in templates.items()}
    return change(templates) if templates else templates


def _literal(value: Any) -> str:
    """Writes a value in Jinja, on one line, so that no text in it can pass for the end of a preamble."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
