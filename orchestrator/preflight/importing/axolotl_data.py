"""Axolotl's data sets. Each has a `type`, which decides its columns and how its rows become text."""

from dataclasses import dataclass, field, replace

from orchestrator.preflight.importing import templates
from orchestrator.preflight.importing.config import Config
from orchestrator.preflight.importing.datasets import (
    Dataset,
    check_message_keys,
    check_role,
    locate,
    set_held_out,
    set_training_data,
)
from orchestrator.preflight.importing.draft import DataEntry, Draft
from orchestrator.preflight.importing.templates import ALPACA, ALPACA_TURNS, ALPACA_WITH_INPUT
from workers.sections import HUB

_OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
_OWN_TEMPLATE = "tokenizer_default"
# By `type`: the prompt for a row with an input, and for one without.
_ALPACA = {
    "alpaca": (
        ALPACA_WITH_INPUT + "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        ALPACA + "\n\n### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "alpaca:chat": (
        f"SYSTEM: {ALPACA_WITH_INPUT}\n" + "USER: {instruction}\n{input}\nASSISTANT:",
        f"SYSTEM: {ALPACA}\n" + "USER: {instruction}\nASSISTANT:",
    ),
}
_ALPACA["alpaca:phi"] = (
    f"<|system|>\n{ALPACA_WITH_INPUT}<|end|>\n" + "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
    f"<|system|>\n{ALPACA}<|end|>\n" + "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
)
_ALPACA["alpaca:chatml"] = (
    f"<|im_start|>system\n{ALPACA_WITH_INPUT}<|im_end|>\n"
    "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
    f"<|im_start|>system\n{ALPACA}<|im_end|>\n"
    "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
)
_ALPACA |= {"alpaca:instruct": _ALPACA["alpaca"], "alpaca_chat": _ALPACA["alpaca:chat"]}
# DPO's types, after "chatml." or "llama3.": the prompt's column, if it has a fixed one.
_PAIR_PROMPTS = {
    "default": "",
    "icr": "input",
    "intel": "question",
    "prompt_pairs": "prompt",
    "ultra": "prompt",
}


@dataclass(frozen=True)
class Rendering:
    """How a data set's rows become text. A spec has one way for all, though plain text goes with any."""

    template: str = ""  # by Axolotl's name for it
    jinja: str = ""
    prompts: tuple[str, str] | None = None  # as in `_ALPACA`
    named_in: Config | None = field(default=None, compare=False)
    key: str = field(default="chat_template", compare=False)


def read_data(draft: Draft, is_refused: bool) -> None:
    config = draft.config
    is_streamed = config.has("pretraining_dataset")
    sections = config.entries("pretraining_dataset" if is_streamed else "datasets")
    if not sections:
        config.refuse("datasets", "is missing. Add a data set, with its path and type")
    if is_streamed:
        config.skip("datasets", "pretraining_dataset comes first")
        draft.note("The data set is downloaded whole, not streamed. For a large one, name some of its files.")
    is_text = all(section.values.get("type") in ("completion", "pretrain") for section in sections)
    if draft.task == "sft" and (is_streamed or (is_text and config.flag("sample_packing"))):
        draft.set("task", "pretrain", "the rows are packed plain text")
        draft.note("Documents are joined into blocks, in which attention crosses from one to the next.")
    held_out = config.entries("test_datasets")
    read = [_read_dataset(draft, section, is_streamed, is_refused) for section in sections + held_out]
    datasets = [dataset for dataset, _ in read]
    set_training_data(draft, datasets[: len(sections)])
    set_held_out(draft, datasets[len(sections) :], "val_set_size")
    renderings = [(dataset, rendering) for dataset, rendering in read if rendering]
    for dataset, rendering in renderings:
        if rendering != renderings[0][1]:
            fix = "Convert the rows to one type, with one template"
            dataset.config.refuse("type", f"has another prompt format than the data set before it. {fix}")
    _set_rendering(draft, renderings[0][1] if renderings else Rendering())

    draft.set("data.max_length", config.number("sequence_len", 512))
    overlong, on_inputs = (
        config.choice("excess_length_strategy", _OVERLONG, "drop"),
        config.flag("train_on_inputs"),
    )
    if draft.task == "sft" and any(section.values.get("type") == "completion" for section in sections):
        draft.set(
            "data.overlong", "error", "Axolotl cuts a long text into several rows. So does task: pretrain"
        )
    elif draft.task != "pretrain":
        draft.set("data.overlong", overlong)
    if draft.task == "sft":
        draft.set("data.train_on", "all" if on_inputs else "assistant")
    if config.flag("curriculum_sampling"):
        draft.set("data.shuffle", False)


def _read_dataset(
    draft: Draft, section: Config, is_streamed: bool, is_refused: bool
) -> tuple[Dataset, Rendering | None]:
    dataset = locate(draft, section, ("path", "name", "split"), section.texts("data_files"))
    kind, rendering = section.get("type", "pretrain" if is_streamed else ""), None
    family, _, variant = str(kind).partition(".")
    columns: dict[str, str] = {}
    if is_refused:
        section.skip_rest()
    elif isinstance(kind, dict) and draft.task == "sft":
        columns, rendering = _own_format(draft, section.section("type", "datasets.type."), dataset.entry)
    elif kind in ("completion", "pretrain") and draft.task in ("sft", "pretrain"):
        columns = {"text": section.text("field text_column", "text")}
        section.carry("type", "data.columns")
    elif str(kind) in _ALPACA and draft.task == "sft":
        columns = {"prompt": "instruction", "completion": "output"}
        columns |= {"system": "input"} if _may_have(draft, dataset.entry, "input") else {}
        rendering = Rendering(prompts=_ALPACA[kind])
    elif kind == "chat_template" and draft.task == "sft":
        columns, rendering = {"messages": section.text("field_messages", "messages")}, _chat(draft, section)
        columns |= {"tools": section.text("field_tools")} if section.has("field_tools") else {}
    elif draft.task == "dpo" and kind in (
        "chat_template",
        "chat_template.default",
        "chat_template.argilla_chat",
    ):
        columns = (
            {} if variant == "argilla_chat" else {"messages": section.text("field_messages", "messages")}
        )
        columns |= {role: section.text(f"field_{role}", role) for role in ("chosen", "rejected")}
        rendering = _chat(draft, section)
    elif (
        draft.task == "dpo" and family in ("chatml", "llama3") and variant in (*_PAIR_PROMPTS, "argilla_chat")
    ):
        if prompt := _PAIR_PROMPTS.get(variant):
            columns = {"prompt": prompt, "chosen": "chosen", "rejected": "rejected"}
            columns |= {"system": "system"} if _may_have(draft, dataset.entry, "system") else {}
        rendering = Rendering(family, named_in=section, key="type")
    elif draft.task == "grpo" and not kind:
        rendering = _chat(draft, section)
    else:
        fix = "Convert the rows to messages, and use type: chat_template"
        section.refuse_value("type", f"which is no prompt format that is known here for {draft.task}. {fix}")
        section.skip_rest()
    return replace(dataset, entry=dataset.entry | ({"columns": columns} if columns else {})), rendering


def _may_have(draft: Draft, entry: DataEntry, column: str) -> bool:
    """Whether the rows have an optional column. Those that cannot be read or are on the Hub may."""
    rows = [] if HUB in str(entry["path"]) else draft.first_rows(entry)
    return not rows or any(column in row for row in rows)


def _chat(draft: Draft, section: Config) -> Rendering:
    check_message_keys(section, "message_field_role", "message_field_content")
    check_message_keys(section.section("message_property_mappings", "datasets.roles."), "role", "content")
    roles = section.section("roles", "datasets.roles.")
    for role in roles.values:
        check_role(roles, role, role)
    check_role(section, "roles_to_train", "assistant")
    section.carry("type", "data.columns")
    owner = section if section.has("chat_template") or section.has("chat_template_jinja") else draft.config
    name, jinja = owner.text("chat_template", _OWN_TEMPLATE), owner.text("chat_template_jinja")
    return Rendering(name, jinja, named_in=owner)


def _own_format(draft: Draft, kind: Config, entry: DataEntry) -> tuple[dict[str, str], Rendering]:
    """A `type` that spells out its columns and format strings."""
    columns = {"prompt": kind.text("field_instruction", "instruction")}
    columns["completion"] = kind.text("field_output", "output")
    extra, system = kind.text("field_input", "input"), kind.text("field_system", "system")
    with_input = kind.text("format", "{instruction} {input} ")
    without_input = kind.text("no_input_format", "{instruction} ")
    system_format, system_prompt = kind.text("system_format", "{system}"), kind.text("system_prompt")
    opening = system_format.replace("{system}", system_prompt.replace("{", "{{").replace("}", "}}"))
    opening = opening if system_prompt else ""
    rows = draft.first_rows(entry)
    has_input = not rows or any(extra in row for row in rows)
    if not rows:
        draft.note(f'The rows could not be read. If they have a column "{system}", it is left out.')
    if any(row.get(system) for row in rows):
        if has_input:
            kind.refuse("field_system", "cannot be read beside an input. Join the two columns in the rows")
        prompts = (system_format.replace("{system}", "{input}") + without_input, opening + without_input)
        return columns | {"system": system}, Rendering(prompts=prompts)
    prompts = (opening + with_input, opening + without_input)
    return columns | ({"system": extra} if has_input else {}), Rendering(prompts=prompts)


def _set_rendering(draft: Draft, rendering: Rendering) -> None:
    config, owner = draft.config, rendering.named_in or draft.config
    tokens = _read_tokens(draft, is_written_out=bool(rendering.prompts))
    name, _, fallback = rendering.template.partition("_fallback_")
    if fallback and draft.tokenizer and not draft.tokenizer.chat_template:
        name = fallback
    if owner is not config or not rendering.template:
        config.skip("chat_template chat_template_jinja", "No data set is rendered with it")
    if rendering.prompts:
        templates.set_instruction_format(draft, *rendering.prompts, tokens)
        draft.note(
            "The .jinja file has Axolotl's prompt format. It takes a row's input as the system message."
        )
    elif rendering.jinja:
        file = draft.find(rendering.jinja) if "{" not in rendering.jinja else None
        draft.set("model.chat_template", file)
        draft.template = "" if file else rendering.jinja
    elif name == "alpaca":
        templates.set_turns(draft, replace(ALPACA_TURNS, system="{content}\n\n", start="{bos}"))
    elif name not in ("", _OWN_TEMPLATE):
        templates.set_named_template(draft, owner, rendering.key, name)
    else:
        owner.skip("chat_template", "The model's own chat template is used")
    variables = config.get("chat_template_kwargs")
    draft.set("model.chat_template_kwargs", variables if rendering.template else None)


def _read_tokens(draft: Draft, is_written_out: bool) -> dict[str, str]:
    """Adds new tokens. Returns the BOS and EOS tokens that the config sets, which a written format uses."""
    config = draft.config
    section = config.section("special_tokens", "special_tokens.")
    named = {
        name: section.text(name) for name in ("bos_token", "eos_token", "unk_token") if section.has(name)
    }
    section.skip("pad_token", "Padding is never attended to or trained")
    added = config.texts("tokens") + section.texts("additional_special_tokens")
    tokenizer = draft.tokenizer if named else None
    for name, token in named.items():
        if tokenizer and token not in tokenizer.get_vocab():
            added.append(token)
        if name == "unk_token" or (tokenizer and getattr(tokenizer, name) == token):
            section.skip(name, "The tokenizer's own is used")
        elif is_written_out:
            section.carry(name, "model.chat_template")
        else:
            section.skip(name, "A turn starts and ends as the template has it")
            draft.note(
                f"special_tokens.{name} does not replace the tokenizer's own. See `orchestrator preview`."
            )
    draft.set("model.special_tokens", list(dict.fromkeys(added)))
    return named
