"""Turns a row into a conversation or a piece of plain text."""

import json
from dataclasses import dataclass
from typing import Any

from workers.data.example import BadRow
from workers.data.readers import WrittenFloat
from workers.errors import InputError, nearest
from workers.spec import Columns, Data

Message = dict[str, str]  # role and content

_PROMPTS = ("prompt", "question", "instruction", "input")
_COMPLETIONS = ("completion", "answer", "response", "output")
_METADATA = {"id", "url", "source", "meta", "metadata", "timestamp"}
_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # ends with a reply

    @property
    def opening(self) -> list[str]:
        """Everything up to the user's first message: rows that share it are held out together."""
        roles = [message["role"] for message in self.messages]
        return [message["content"] for message in self.messages[: roles.index("user") + 1]]

    @property
    def prompt(self) -> str:
        return next(message["content"] for message in reversed(self.messages) if message["role"] == "user")


def choose_columns(path: str, names: list[str], data: Data) -> Columns:
    """Checks `data.columns` against a file's column names, or detects them where there is no doubt."""
    columns = data.columns or _detect(names)
    found = ", ".join(json.dumps(name, ensure_ascii=False) for name in names)
    if len(names) == 1 and any(separator in names[0] for separator in ";\t|"):
        raise InputError(f"{path}: the header {found} is not separated by commas. Save the file with commas.")
    if columns is None:
        prompt, completion = [*names, "…", "…"][:2]
        plain = ", or {text: text} for plain text" if "text" in names else ""
        raise InputError(
            f"{path}: cannot tell which of the columns {found} to train on. Set data.columns, "
            f"such as {{prompt: {prompt}, completion: {completion}}}{plain}."
        )
    for role, name in columns.named.items():
        if name not in names and data.columns and (role != "system" or path.lower().endswith(".csv")):
            match = nearest(name, names)
            fix = f'Did you mean "{match}"?' if match else "Name one of those."
            raise InputError(f'{path}: data.columns.{role} is "{name}", but the columns are {found}. {fix}')
    if columns.text and data.system:
        raise InputError(f"{path} is plain text, which has no place for data.system. Remove that key.")
    return columns


def _detect(names: list[str]) -> Columns | None:
    if "messages" in names:
        return Columns(messages="messages", system="system")
    prompts, completions = ([name for name in usual if name in names] for usual in (_PROMPTS, _COMPLETIONS))
    if len(prompts) == len(completions) == 1:
        return Columns(prompt=prompts[0], completion=completions[0], system="system")
    # Beside any other column, `text` is as likely to be a prompt whose label would be ignored.
    return Columns(text="text") if set(names) - _METADATA == {"text"} else None


def shape(row: dict[str, Any], columns: Columns, default_system: str | None) -> Conversation | str:
    if columns.text:
        return _cell(row, columns.text)
    if columns.prompt and columns.completion:
        messages = [
            {"role": "user", "content": _cell(row, columns.prompt)},
            {"role": "assistant", "content": _cell(row, columns.completion)},
        ]
    else:
        messages = _messages(row, columns.messages or "")
    system = _text(row.get(columns.system or ""), "the system prompt") if columns.system else ""
    if messages[0]["role"] == "system":
        if system.strip() and system != messages[0]["content"]:
            raise BadRow("malformed", "the row has two different system prompts", "Keep one")
    elif content := system if system.strip() else default_system:
        messages.insert(0, {"role": "system", "content": content})
    return Conversation(messages)


def _text(value: Any, what: str) -> str:
    """Text as it is, a number as it was written, anything else as JSON."""
    if value is None:
        return ""
    if isinstance(value, WrittenFloat):
        return value.text
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("malformed", f"{what} is not valid UTF-8", "Save the file as UTF-8") from None
    return text


def _filled(value: Any, what: str) -> str:
    if not (text := _text(value, what)).strip():
        raise BadRow("empty", f"{what} is empty", "Fill it in")
    return text


def _cell(row: dict[str, Any], name: str) -> str:
    if name not in row:
        raise BadRow("empty", f'column "{name}" is missing', "Add it")
    value = row[name]
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        raise BadRow(
            "malformed", f'column "{name}" holds chat messages', "Put them all in one messages column"
        )
    return _filled(value, f'column "{name}"')


def _messages(row: dict[str, Any], name: str) -> list[Message]:
    if not isinstance(row.get(name), list):
        raise BadRow("malformed", f'column "{name}" is not a list', 'Write [{"role": …, "content": …}, …]')
    if row.get("tools"):
        raise BadRow("unsupported", "the row has tools, which would not reach the model", "Remove them")
    messages = [_message(message, f"message {number}") for number, message in enumerate(row[name], 1)]
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()  # no reply follows, so nothing is learned from it
    if not any(message["role"] == "user" for message in messages):
        raise BadRow("no_reply", "no assistant message follows a user message", "Add the reply")
    return messages


def _message(message: Any, what: str) -> Message:
    if not isinstance(message, dict) or "role" not in message:
        raise BadRow("malformed", f"{what} has no role", 'Write it as {"role": …, "content": …}')
    if message["role"] not in _ROLES:
        cause = f"{what} has the role {json.dumps(message['role'])}"
        raise BadRow("unsupported", cause, f"Use one of {', '.join(_ROLES)}")
    if extra := [
        key for key, value in message.items() if key not in ("role", "content") and value is not None
    ]:
        raise BadRow("unsupported", f'{what} has "{extra[0]}", which would not reach the model', "Remove it")
    if isinstance(message.get("content"), list):
        raise BadRow("unsupported", f"the content of {what} is a list", "Join its parts into one text")
    read = _text if message["role"] == "system" else _filled
    return {"role": message["role"], "content": read(message.get("content"), what)}
