"""Ollama's Modelfile, with a Go template that writes the prompts that training did.

All text is in Go's string literals, where neither the Modelfile's parser nor Go's takes it for syntax.
"""

from functools import partial

from orchestrator.inference.gguf.layout import SYSTEM_MARK, Layout, Step
from workers.generation.prompt_defaults import PromptDefaults

_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
# Ollama's templates have no such function, and no subtraction: `len (slice . 1)` is the length less one.
_STRIP = r"""{{- define "strip" }}
  {{- if and . (eq (slice . 0 1) " " "\n" "\t" "\r") }}{{ template "strip" slice . 1 }}
  {{- else }}{{ template "rstrip" . }}
  {{- end }}
{{- end }}
{{- define "rstrip" }}
  {{- if and . (eq (slice . (len (slice . 1))) " " "\n" "\t" "\r") }}
    {{- template "rstrip" slice . 0 (len (slice . 1)) }}
  {{- else }}{{ . }}
  {{- end }}
{{- end }}"""
# top_k is for Ollama's /v1, which replaces the temperature with 1 if a request has none.
_GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1}


def render_modelfile(
    file: str,
    layout: Layout | None,
    defaults: PromptDefaults,
    added_bos: str,
    stops: list[str],
    max_new_tokens: int,
    context: int,
) -> str:
    """`layout` is None for a model without a chat template. `added_bos` is what the file's tokenizer adds."""
    system = defaults.system or ""
    # The parser has no escapes, and drops the characters that are not printable.
    fits = '"""' not in system and system.replace("\n", "").replace("\t", "").isprintable()
    if layout:
        template = _chat_template(layout, defaults.prompt_format, "" if fits else system, added_bos)
    else:
        template = ['{{- $text := "" }}', "{{- range .Messages }}{{ $text = .Content }}{{ end }}"]
        template += [*_formatting(defaults.prompt_format), "{{- $text }}"]
    lines = [f"FROM ./{file}", "", 'TEMPLATE """' + "\n".join(template) + '"""', ""]
    if system and fits:
        lines += [f'SYSTEM """{system}"""', ""]
    elif system:
        lines += ["# The system prompt is in the template, since SYSTEM cannot hold all its characters.", ""]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    parameters = _GREEDY | {"num_predict": max_new_tokens, "num_ctx": context}
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters.items()), ""])


def _chat_template(layout: Layout, prompt_format: list[str], system: str, added_bos: str) -> list[str]:
    texts = {
        step: text if step.previous else text.removeprefix(added_bos) for step, text in layout.texts.items()
    }
    pairs = list(dict.fromkeys((step.previous, step.role) for step in texts))
    write = partial(_between, texts, layout.trimmed.get("system"))

    def branch(previous: str, role: str) -> str:
        test = (
            f'and (eq $previous "{previous}") (eq .Role "{role}")' if role else f'eq $previous "{previous}"'
        )
        return f"{{{{- else if {test} }}}}{write(previous, role)}"

    content = "{{ $text }}"
    for role, method in layout.trimmed.items():
        if role != "system":
            content = _either(f'eq .Role "{role}"', f'{{{{ template "{method}" $text }}}}', content)
    formatting = [f"  {line}" for line in _formatting(prompt_format)]
    body = [
        '{{- if eq .Role "system" }}{{ continue }}',
        "{{- else if .ToolCalls }}" + _refusal("tool_calls. Send a call back as the text that it came as"),
        *(branch(previous, role) for previous, role in pairs if role),
        "{{- else if not $previous }}{{ continue }}",  # Ollama drops a long chat's oldest messages
        "{{- else }}" + _refusal("these roles in this order"),
        "{{- end }}",
        "{{- $text := .Content }}",
        *(['{{- if eq .Role "user" }}', *formatting, "{{- end }}"] if formatting else []),
        content.replace("{{", "{{-", 1),
        "{{- $previous = .Role }}",
    ]
    return [
        *([_STRIP] if layout.trimmed else []),
        f"{{{{- $system := {f'or .System {_literal(system)}' if system else '.System'} }}}}",
        '{{- $previous := "" }}',
        "{{- range $index, $_ := .Messages }}",
        *(f"  {line}" for line in body),
        "{{- end }}",
        '{{- if eq $previous "assistant" }}',  # whose reply the model goes on with
        *(branch(previous, role) for previous, role in pairs if not role),
        "{{- end }}",
    ]


def _between(texts: dict[Step, str], strip: str | None, previous: str, role: str) -> str:
    """The actions that write the text between two messages, with only the conditions that matter."""
    system = f'{{{{ template "{strip}" $system }}}}' if strip else "{{ $system }}"

    def actions(has_system: bool, is_last: bool) -> str:
        step = Step(previous, role, has_system, is_last)
        text = texts.get(step, texts.get(step._replace(is_last=not is_last)))
        if text is None:
            return _refusal(f"this chat {'with' if has_system else 'without'} a system prompt")
        return system.join(f"{{{{ {_literal(part)} }}}}" if part else "" for part in text.split(SYSTEM_MARK))

    is_last = "eq (len (slice $.Messages $index)) 1"
    by_system = (_either(is_last, actions(has, True), actions(has, False)) for has in (True, False))
    return _either("$system", *by_system)


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


def _formatting(pieces: list[str]) -> list[str]:
    """Puts `$text` into the run's format, unless it is in it already. Go counts a string's bytes."""
    if not pieces:
        return []
    start, end = (len(piece.encode()) for piece in (pieces[0], pieces[-1]))
    has_start = f"(eq (slice $text 0 {start}) {_literal(pieces[0])})"
    has_end = f"(eq (slice $text (len (slice $text {end}))) {_literal(pieces[-1])})"
    is_formatted = (
        f"and (ge (len $text) {max(start, end)}) {has_start} {has_end}" if start or end else "false"
    )
    return [
        f"{{{{- if and $text (not ({is_formatted})) }}}}",
        f"  {{{{- $text = print {' $text '.join(map(_literal, pieces))} }}}}",
        "{{- end }}",
    ]


def _refusal(what: str) -> str:
    """Fails the request with these words, as the name of a template that does not exist."""
    return f'{{{{ template "This model cannot be shown {what}." . }}}}'


def _literal(text: str) -> str:
    escaped = (_ESCAPES.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(escaped)}"'
