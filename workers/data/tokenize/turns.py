"""Renders each reply of a chat as inference would meet it: a generation prompt, and what completes it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.formats.messages import Message, Tool
from workers.data.tokenize.chat_template import ChatTemplate, is_only_text

_GROWTH = 4  # of the blocks of replies, so that all their checks together cost less than two of the last


class TurnText(NamedTuple):
    prompt: str
    reply: str  # up to and including its stop token


def render_turn(template: ChatTemplate, tools: list[Tool], images: bool, messages: list[Message]) -> TurnText:
    """Renders the last message as the reply to the others."""
    prompt = template.apply(messages[:-1], tools, True, images)
    whole = template.apply(messages, tools, False, images)
    stop, tail = template.closing
    start = prompt
    if not (is_only_text(messages[-1]) or whole.startswith(prompt)):
        start = prompt.removesuffix(template.forced_opening)
    if whole.startswith(start):
        reply = whole[len(start) :]
        return TurnText(prompt, reply.removesuffix(tail) if reply.endswith(stop + tail) else reply.rstrip())
    if is_only_text(messages[-1]):
        # The generation prompt starts the reply itself, as with a forced "<think>".
        forced = prompt[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
        return TurnText(prompt, messages[-1]["content"].removeprefix(forced) + stop)
    cause = f"the chat template rewrites what is before message {len(messages)} once that is added"
    raise BadRow("template", cause, "Set model.chat_template: chatml")


def render_turns(template: ChatTemplate, chat: Conversation, replies: list[int]) -> Iterator[TurnText]:
    """Yields `render_turn` for each reply, in linear time if the template only appends to earlier turns.

    Each reply of a block is rendered in a short excerpt of the chat. If the excerpts add up to the block's
    last turn, they stand. If not, each reply of that block is rendered with all that precedes it.
    """
    render = partial(render_turn, template, chat.tools, bool(chat.images))
    done, last = 0, TurnText("", "")
    while block := replies[done : _GROWTH * max(done, 1)]:
        additions = _additions(render, chat.messages, last, [replies[done - 1], *block]) if done else []
        for added in additions:
            yield (last := TurnText(last.prompt + last.reply + added.prompt, added.reply))
        for index in block[len(additions) :]:
            yield (last := render(chat.messages[: index + 1]))
        done += len(block)


def _additions(
    render: Callable[[list[Message]], TurnText], messages: list[Message], first: TurnText, replies: list[int]
) -> list[TurnText]:
    """Lists what each reply after the `first` adds to the text. Empty unless the template only appends."""
    roles = [message["role"] for message in messages]
    opening = messages[: roles.index("assistant", roles.index("user"))]
    additions, earlier_reply = [], first.reply
    with suppress(BadRow):  # if the fault is not the excerpt's, it comes again in its place
        start = render([*opening, messages[replies[0]]]).prompt
        for earlier, index in pairwise(replies):
            prompt, reply = render(opening + messages[earlier : index + 1])
            if not prompt.startswith(start + earlier_reply):
                return []
            additions.append(TurnText(prompt[len(start + earlier_reply) :], reply))
            earlier_reply = reply
        last = render(messages[: replies[-1] + 1])
        if last.reply == earlier_reply and "".join(last) == "".join(map("".join, [first, *additions])):
            return additions
    return []
