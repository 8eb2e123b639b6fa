"""Reduces a Jinja chat template to the texts that it writes between messages, by rendering made-up chats."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from workers.data.example import BadRow
from workers.data.formats.messages import Message, Tool
from workers.data.tokenize.chat_template import CALL_ID, CALLING, QUESTION, RESULT, ChatTemplate
from workers.data.tokenize.replies import ReplyRenderer

SYSTEM_MARK = "Mark7system"  # stands for the system prompt, wherever the template puts that
_ROLES = {"u": "user", "a": "assistant", "c": "assistant", "t": "tool"}  # c calls a tool
_LONGER = "a chat of several turns"
# By importance. Later chats repeat the steps of earlier ones, and so show whether those texts always hold.
_CHATS = {"u": "a prompt", "uau": _LONGER, "uauau": _LONGER, "uauauau": _LONGER, "au": ""}
_TOOL_CHATS = dict.fromkeys(("uct", "uctau", "uctct"), "a chat with a tool's result") | {"uctt": ""}
_AWKWARD = "{} \"a\" 'b' \\ <c> & é\n\n\td"
_PADDED = " \n{}\n "


class Step(NamedTuple):
    """The place before a message. An empty role is the start or the end of the chat."""

    previous: str
    role: str
    has_system: bool
    is_last: bool  # some templates put the system prompt or the tools before the last message


@dataclass(frozen=True)
class Layout:
    texts: dict[Step, str]  # without the steps that the template refuses
    trimmed: dict[str, str]  # by role: strip or rstrip, if it does that to the content
    inexact: tuple[str, ...]  # the kinds of chat for which these texts give another prompt, or none


def find_layout(tokenizer: PreTrainedTokenizerBase, tools: list[Tool], has_system: bool) -> Layout:
    """`tools` become part of the texts. `has_system` says whether the model's prompts usually have one."""
    probe, texts, inexact = _Probe(ChatTemplate(tokenizer), tools), dict[Step, str](), list[str]()
    for shape, kind in (_CHATS | _TOOL_CHATS if tools else _CHATS).items():
        for with_system in (False, True):
            found = probe.steps(shape, with_system)
            conflicts = [step for step, text in found if texts.setdefault(step, text) != text]
            if kind and with_system == has_system and (conflicts or not found):
                inexact.append(kind)

    trimmed = {}
    for role, shape, mark in probe.marks_by_role(has_system):
        render = partial(probe.render, shape, has_system or role == "system")
        plain, padded, awkward = render(), _PADDED.format(mark), _AWKWARD.format(mark)
        forms = {"": padded, "strip": padded.strip(), "rstrip": padded.rstrip()}
        shown = render({mark: padded})
        method = next((name for name, form in forms.items() if shown == plain.replace(mark, form)), None)
        if method:
            trimmed[role] = method
        elif method is None:
            inexact.append(f"whitespace around a message of the role {role}")
        if render({mark: awkward}) != plain.replace(mark, awkward):
            inexact.append(f"quotes, tags or line breaks in a message of the role {role}")
    return Layout(texts, trimmed, tuple(dict.fromkeys(inexact)))


@dataclass(frozen=True)
class _Probe:
    """Renders the chat that a string such as `uau` spells."""

    template: ChatTemplate
    tools: list[Tool]

    def render(self, shape: str, with_system: bool, changes: dict[str, str] | None = None) -> str:
        """Returns nothing if the template refuses it. `changes` has the contents to use in place of marks."""
        messages: list[Message] = [{"role": "system", "content": SYSTEM_MARK}] if with_system else []
        for index, letter in enumerate(shape):
            plain = (RESULT if letter == "t" else {}) | {"role": _ROLES[letter], "content": _mark(index)}
            messages.append(CALLING if letter == "c" else plain)
        messages = [
            turn | {"content": (changes or {}).get(turn["content"], turn["content"])} for turn in messages
        ]
        with suppress(BadRow):
            return self.template.apply(messages, self.tools, as_prompt=True)
        return ""

    def steps(self, shape: str, with_system: bool) -> list[tuple[Step, str]]:
        """The text before each message, and after the last. Empty if the template does not show them all."""
        rest, texts = self.render(shape, with_system), []
        if with_system and SYSTEM_MARK not in rest:
            return []
        for index, letter in enumerate(shape):
            content = self._call() if letter == "c" else _mark(index)
            if not content or content not in rest:
                return []
            text, _, rest = rest.partition(content)
            texts.append(text)
        # A message that is shown twice, or a result that names its call, cannot be filled in later.
        if re.search(rf"Mark7at\d|{CALL_ID}|{RESULT['name']}", "".join([*texts, rest])):
            return []
        roles = [_ROLES[letter] for letter in shape]
        pairs = enumerate(zip(["", *roles], [*roles, ""], [*texts, rest], strict=True), 1)
        return [
            (Step(before, role, with_system, at == len(roles)), text) for at, (before, role, text) in pairs
        ]

    def marks_by_role(self, has_system: bool) -> list[tuple[str, str, str]]:
        """Each role, a chat that has it, and the mark of that message."""
        marks = [("system", "u", SYSTEM_MARK), ("user", "u", _mark(0)), ("assistant", "uau", _mark(1))]
        return [*marks, ("tool", "uct", _mark(2))] if self.tools and self.steps("uct", has_system) else marks

    def _call(self) -> str:
        """The made-up call as the model writes it, which is how Ollama's client sends it back."""
        renderer = ReplyRenderer(self.template)
        with suppress(BadRow):
            reply = renderer.render(self.tools, False, [QUESTION, CALLING]).reply
            return renderer.stops.pattern.split(reply)[0]
        return ""


def _mark(index: int) -> str:
    return f"Mark7at{index}"
