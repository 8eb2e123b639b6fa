"""Chooses the chat template. A format that no model ships is written out as Jinja, beside the spec."""

import json
import re
from dataclasses import dataclass, replace

from orchestrator.preflight.importing.config import Config
from orchestrator.preflight.importing.draft import Draft

# The wording of Stanford Alpaca (Taori et al. 2023), on which these rows were trained.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."
ALPACA = f"{_TASK}. {_REQUEST}"
ALPACA_WITH_INPUT = f"{_TASK}, paired with an input that provides further context. {_REQUEST}"


@dataclass(frozen=True)
class Turns:
    """A format of chats. Each text may have {content}, {bos} and {eos}."""

    system: str
    user: str  # through the start of the reply
    assistant: str
    start: str = ""


def _marked(opening: str, closing: str, start: str = "", assistant: str = "assistant") -> Turns:
    system, user = (f"{opening.format(role)}{{content}}{closing}" for role in ("system", "user"))
    return Turns(system, user + opening.format(assistant), f"{{content}}{closing}", start)


ALPACA_TURNS = Turns("{content}", "### Instruction:\n{content}\n\n### Response:\n", "{content}{eos}\n\n")
_CHATML = _marked("<|im_start|>{}\n", "<|im_end|>\n")
_LLAMA3 = _marked("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", "{bos}")
_GEMMA = _marked("<start_of_turn>{}\n", "<end_of_turn>\n", "{bos}", "model")
# By a pattern for their templates' names: a marker of that family, and its format for a model that lacks it.
_FAMILIES: dict[str, tuple[str, Turns | None]] = {
    r"qwen_?\d*(_\d)?(_nothink)?|smollm2?|yi": ("<|im_start|>", _CHATML),
    r"llama_?3": ("<|start_header_id|>", _LLAMA3),
    r"gemma[23]?": ("<start_of_turn>", replace(_GEMMA, system="")),
    r"qwen.*|falcon_h1|intern.*|mimo.*|minicpm.*|lfm2.*": ("<|im_start|>", None),
    r"llama2.*|mi(ni)?stral.*|pixtral": ("[INST]", None),
    r"(aya|bailing|chatglm|cohere|command_a|dbrx|deepseek|ernie|exaone|falcon|gemma|glm|gpt_oss|granite|hunyuan"
    r"|jamba|kimi|llama|llava|minimax|mllama|moonlight|moss|nemotron|olmo|openchat|paligemma|phi|seed|solar"
    r"|zephyr).*": ("", None),
}


def set_named_template(draft: Draft, config: Config, key: str, name: str) -> None:
    """These tools ship a copy of each family's template. The model's own is used, if it is of that family."""
    if name == "chatml":
        draft.set("model.chat_template", "chatml")
        return
    family = next((found for pattern, found in _FAMILIES.items() if re.fullmatch(pattern, name)), None)
    if not family:
        fix = "Remove it to use the model's own, or write it as a .jinja file for model.chat_template"
        config.refuse_value(key, f"which is not a template that is known here. {fix}")
        return
    marker, turns = family
    own = str(draft.tokenizer.chat_template or "") if draft.tokenizer else None
    if own is None or (own and marker in own):
        config.skip(key, "The model's own chat template is used")
        unseen = " It could not be read, and a base model may have none." if own is None else ""
        draft.note(
            f"The model's own chat template stands in for {config.tool}'s {name}.{unseen} Their default "
            "system prompts and tool formats may differ: see `orchestrator preview`."
        )
    elif turns:
        set_turns(draft, turns)
    else:
        fix = "Name the instruction-tuned model, or use chatml"
        config.refuse_value(key, f"but the model has no such template of its own. {fix}")


def set_turns(draft: Draft, turns: Turns) -> None:
    """Writes a template for chats without tools."""
    names = {"content": "message.content", "bos": "bos_token", "eos": "eos_token"}
    roles = {role: text for role in ("system", "user", "assistant") if (text := getattr(turns, role))}
    lines = [_written(turns.start, names), "{%- for message in messages %}"]
    for role, text in roles.items():
        lines += [f'{{%- if message.role == "{role}" %}}{_written(text, names)}{{%- endif %}}']
    draft.template = "\n".join([*lines, "{%- endfor %}\n"])


def set_instruction_format(draft: Draft, with_input: str, without_input: str, tokens: dict[str, str]) -> None:
    """Writes a template for one instruction and its answer. `tokens` may replace the BOS and EOS tokens.

    A message has one text, so the row's optional input, or else its system prompt, is the system message.
    """
    bos, eos = (json.dumps(tokens[name]) if name in tokens else name for name in ("bos_token", "eos_token"))
    if not draft.tokenizer:
        draft.note(
            "The tokenizer could not be read. If it adds no BOS token, take that out of the .jinja file."
        )
    adds_bos = not draft.tokenizer or draft.tokenizer.encode("a")[:1] == [draft.tokenizer.bos_token_id]
    names = {"instruction": "message.content", "input": "extra", "bos": bos, "eos": eos}
    lines = [
        '{%- set extra = messages[0].content if messages[0].role == "system" else "" %}',
        *([_written("{bos}", names)] if adds_bos else []),
        "{%- for message in messages %}",
        f'{{%- if message.role == "assistant" %}}{_written("{instruction}{eos}", names)}',
        f'{{%- elif message.role == "user" and extra %}}{_written(with_input, names)}',
        f'{{%- elif message.role == "user" %}}{_written(without_input, names)}',
        "{%- endif %}",
        "{%- endfor %}\n",
    ]
    draft.template = "\n".join(lines)


def _written(text: str, names: dict[str, str]) -> str:
    """Jinja that writes a text with these fields filled in. All else is quoted, so it stays text."""
    pieces = re.split(r"(\{\{|\}\}|\{\w+\})", text)
    parts = [
        names.get(piece[1:-1]) or _quoted(piece[0] if piece in ("{{", "}}") else piece)
        if at % 2
        else _quoted(piece)
        for at, piece in enumerate(pieces)
        if piece
    ]
    return "{{- " + " ~ ".join(parts or ['""']) + " }}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
