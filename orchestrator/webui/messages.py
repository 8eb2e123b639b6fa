"""Rewords the product's messages for the page: its own controls in place of spec keys and flags."""

import re
from collections.abc import Callable

from orchestrator.specs.keys import fields

# The form's controls, by the spec key that each one sets. The form takes its labels from here.
LABELS = {
    "model.name": "Model",
    "model.chat_template": "Chat template",
    "model.chat_template_kwargs": "Turn thinking on",
    "model.quantization": "Load the model in 4 bits",
    "model.dtype": "Compute in fp32",
    "data.train": "Data",
    "data.train.sheet": "Sheet",
    "data.encoding": "Encoding",
    "data.columns.prompt": "Prompt column",
    "data.columns.messages": "Chat column",
    "data.columns.text": "Text column",
    "data.columns.completion": "Answer column",
    "data.columns.chosen": "Chosen column",
    "data.columns.rejected": "Rejected column",
    "data.columns.image": "Image column",
    "data.columns.input": "Context column",
    "data.columns.system": "System column",
    "data.columns.history": "History column",
    "data.columns.tools": "Tools column",
    "data.columns.reasoning": "Reasoning column",
    "data.columns.label": "Good or bad column",
    "data.ignore_columns": "Columns to leave out",
    "data.system": "System prompt",
    "data.bad_rows": "Skip bad rows",
    "data.special_tokens": "Allow chat markers in rows",
    "data.max_rows": "Row limit",
    "data.max_length": "Length limit",
    "data.overlong": "Longer rows",
    "data.eval_fraction": "Held-out share",
    "objective.rewards": "Reward",
    "lora.r": "Rank",
    "lora.alpha": "Alpha",
    "train.lr": "Learning rate",
    "train.epochs": "Epochs",
    "train.batch_size": "Batch size",
}
TASK_LABELS = {
    "sft": "Write answers (SFT)",
    "classify": "Pick a label (classification)",
    "dpo": "Prefer the better answer (DPO)",
    "grpo": "Earn a reward (GRPO)",
    "pretrain": "Continue text (pretraining)",
}
_CHECKBOXES = (
    r"data\.bad_rows: skip|data\.special_tokens: allow|model\.(?:quantization: nf4|dtype: fp32)"
    r"|model\.chat_template_kwargs: \{\w+: \w+\}"
)
_QUOTED = r'"(?:[^"\\\n]|\\.)*"'
_FILE = r"(?:(?!\. |: |, ).)*?\.(?i:csv|tsv|jsonl?|ndjson|txt|parquet|xlsx)\b"
# What users wrote: quoted text, a path or an opening file name, which may have spaces, and listed columns.
_USERS_TEXT = rf"{_QUOTED}|(?<!\S)/{_FILE}|^(?!data\.train ){_FILE}|(?<=the model does not see: ).*"
_START, _END = r"(?<![\w./-])", r"(?![\w/-]|\.\w)"  # of a key that is no part of a file's name
_ROLES = rf"\{{\w+: (?:{_QUOTED}|[^{{}}\"])*\}}"
_SERVERS_TOKEN = "the server's Hugging Face token (HF_TOKEN when the page starts)"

# Advice that does not carry over key by key. A {key} in the page's wording becomes its control.
_PHRASES = {
    r"Choose one, as in \{path: …, sheet: " + _QUOTED + r"\}": "Choose one under {data.train.sheet}",
    r"Set data\.columns, such as " + _ROLES + f"(?:, or {_ROLES} for plain text)?": "Choose the columns",
    f", or {_ROLES} for a vision-language model": (
        ", with an {data.columns.image} for a vision-language model"
    ),
    r"Set data\.columns to " + _ROLES: "Choose it as the {data.columns.image}",
    r", or set data\.columns(?=\.(?!\w))": ", or choose the columns",
    r"named in data\.columns" + _END: "and choose that as the {data.columns.prompt}",
    r", or use it in data\.format": "",
    r"Name a vision-language model and set vision: \{\}": (
        "Name a vision-language model, and choose it as the {data.columns.image}"
    ),
    r", or remove vision|, or give it an encoder with vision\.encoder": "",
    r"Set it to a \.jinja file, or use an": "Choose one under {model.chat_template}, or use an",
    r"Set them for all rows in model\.chat_template_kwargs": (
        "The page has one such option, {model.chat_template_kwargs}"
    ),
    r"(?<=data\.system\. )Remove that key": "Empty that field",
    r"^model\.(?:dtype|quantization)(?=: )": "{model.name}",
    r"(?<=in bitsandbytes\. )Remove the key": "Untick {model.quantization}",
    r"drop or error": "drop",
    r"Leave it out for the default,": "The default is",
    r"Set data\.eval or data\.eval_fraction": "Raise {data.eval_fraction}",
    r"Try model\.dtype=fp32": "Train again with {model.dtype}",
    r", name a file in data\.eval,": ",",
    r" or train\.max_steps(?=,)": "",
    r"try train\.max_steps: \d+": "raise {train.epochs}",
    r" To see whether more steps would help, set train\.eval_every\.": "",
    r" To search further, set sweep\.trials above \d+ and run again\.": "",
    r"train\.epochs: auto gives": "the automatic choice of {train.epochs} gives",
    r"set data\.overlong: drop or truncate": "change {data.overlong}",
    r", or shard the model across workers with compute\.strategy: zero3": ", or use a smaller model",
    r", or bf16 on a GPU that has it": "",
    r", or use bf16 or fp32": ", or tick {model.dtype}",
    r"Set compute\.accelerator: [\w-]+\. It then needs about [\d.]+ \w+": (
        "Use a smaller model, or start the page on a machine with a larger GPU"
    ),
    r"Check the name, model\.revision and the network; a gated model needs HF_TOKEN": (
        f"Check the name and the network. A gated model needs {_SERVERS_TOKEN}, "
        "of an account that has accepted the model's terms on the Hub"
    ),
    r"a private model needs HF_TOKEN": f"a private model needs {_SERVERS_TOKEN}",
    r"If you trust its code, set model\.trust_remote_code: true, or add --trust-remote-code": (
        "The page never runs a model's own code, so name another model"
    ),
    r"Run `orchestrator clean`, or name another output": "Make room on that disk",
    r"use `orchestrator cancel`": "press “Cancel”",
    r"Make room, first of all for (?=/)": "Make room for ",
    r"and run the same command": "and press “Resume”",
    r"Set HF_TOKEN to a token with write access, or run: hf auth login": (
        "Paste a token with write access under “Token”"
    ),
    r"add --public or set hub\.private: false": "tick “Public”",
    r"Add --merge": "Tick “Merge into the base model”",
}


def page_message(text: str) -> str:
    """Names the page's controls in a message. It says so if the page has none for a key."""
    missing: dict[str, None] = {}

    def key_alone(found: re.Match[str]) -> str:
        if found[0] in LABELS:
            return _control(found[0])
        if found[0] in fields():
            missing[found[0]] = None
        return found[0]

    rules = {_USERS_TEXT: _unchanged} | {pattern: _phrase(words) for pattern, words in _PHRASES.items()}
    rules |= _SETTINGS | {rf"{_START}[a-z]+(?:\.[a-z_]+)+{_END}": key_alone}
    patterns = [(re.compile(pattern), reword) for pattern, reword in rules.items()]

    def first_rule(found: re.Match[str]) -> str:
        matches = ((pattern.match(text, found.start()), reword) for pattern, reword in patterns)
        return next(reword(match) for match, reword in matches if match)

    reworded = re.sub("|".join(f"(?:{pattern})" for pattern in rules), first_rule, text)
    if missing:
        keys = " or ".join(missing)
        reworded += f" The page has no control for {keys}: that takes a spec file and `orchestrator run`."
    return reworded


def _control(key: str) -> str:
    return f"“{LABELS[key]}”"


def _unchanged(found: re.Match[str]) -> str:
    return found[0]


def _phrase(words: str) -> Callable[[re.Match[str]], str]:
    return lambda _: re.sub(r"\{(.+?)\}", lambda key: _control(key[1]), words)


def _tick(found: re.Match[str]) -> str:
    verb = {"Set ": "Tick ", "set ": "tick ", "and ": "and tick "}[found[1]]
    return verb + _control(found[2].partition(":")[0])


def _set_roles(found: re.Match[str]) -> str:
    """Rewords `Set data.columns: {prompt: a, completion: b}`."""
    pairs = re.findall(r"(?:\{|, )(prompt|completion|messages): (.*?)(?=, completion: |\}$)", found[1])
    return "Set " + " and ".join(f"{_control(f'data.columns.{role}')} to {name}" for role, name in pairs)


_KEYS, _TASKS = "|".join(map(re.escape, LABELS)), "|".join(TASK_LABELS)
_SETTINGS: dict[str, Callable[[re.Match[str]], str]] = {
    rf"\b([Ss]et |and )({_CHECKBOXES})": _tick,
    rf"Set data\.columns: ({_ROLES})": _set_roles,
    r"\b([Ss]et) (data\.columns\.\w+): (.*?)(?=\. To leave it out| to show it| to drop such)": (
        lambda found: f"{found[1]} {_control(found[2])} to {found[3]}"
    ),
    rf"\b([Ss]et) ({_KEYS}): ": lambda found: f"{found[1]} {_control(found[2])} to ",
    rf"\band ({_KEYS}): ": lambda found: f"and set {_control(found[1])} to ",
    rf"\b([Ss]et) task: ({_TASKS})\b": lambda found: f"{found[1]} “Task” to “{TASK_LABELS[found[2]]}”",
    rf"\btask: ({_TASKS})\b": lambda found: f"the task “{TASK_LABELS[found[1]]}”",
}
