"""Renders every reply of a chat, in linear time where the template allows it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.formats.messages import Message
from workers.data.tokenize.replies import ReplyRenderer, TurnText

_FIRST_BLOCK = 8  # replies, for which excerpts would save no work
_GROWTH = 4  # of the blocks of replies, so that all their checks together cost less than two of the last


def render_turns(renderer: ReplyRenderer, chat: Conversation, replies: list[int]) -> Iterator[TurnText]:
    """Yields the text of each reply, in linear time if the template only appends to earlier turns.

    Each reply of a block is rendered, and checked like any other, in a short excerpt of the chat. If the
    excerpts add up to the block's last turn, they stand. If not, each is rendered with all that precedes it.
    """
    render = partial(renderer.render, chat.tools, bool(chat.images))
    done, last = 0, TurnText("", "")
    while block := replies[done : _GROWTH * done or _FIRST_BLOCK]:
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
