"""Finds the tokens that end a reply: the model's own, and the template's where it writes none of those."""

import re
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from workers.data.example import BadRow
from workers.data.formats.messages import Message
from workers.data.tokenize.chat_template import (
    CALL_ID,
    CALLING,
    QUESTION,
    REPLY,
    RESULT,
    TAG,
    ChatTemplate,
    made_up_call,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def get_model_stops(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """The tokenizer's EOS token, and the others at which transformers' `generate` stops for its model."""
    return [tokenizer.eos_token, *tokenizer.init_kwargs.get("stop_tokens", [])]


def set_model_stops(tokenizer: "PreTrainedTokenizerBase", eos_token_id: int | list[int] | None) -> None:
    """Records a generation config's EOS ids in `init_kwargs`, so that they go wherever the tokenizer goes."""
    ids = [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or []
    others = [id_ for id_ in ids if id_ != tokenizer.eos_token_id and 0 <= id_ < len(tokenizer)]
    tokenizer.init_kwargs.pop("stop_tokens", None)
    if others:
        tokenizer.init_kwargs["stop_tokens"] = tokenizer.convert_ids_to_tokens(others)


class Ending(NamedTuple):
    stop: str = ""  # empty if the template has none, so that the EOS token must be added
    borrowed: str = ""  # the text through the stop token, if that is written only once more follows


class Stops:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def of_reply(self) -> Ending:
        return self._ending(REPLY, REPLY["content"], QUESTION, None)

    @cached_property
    def of_call(self) -> Ending:
        return self._ending(CALLING, "CalledValue", RESULT, self.of_reply)

    @cached_property
    def tokens(self) -> list[str]:
        own = (self.of_reply.stop, self.of_call.stop)
        return [*self._models, *(stop for stop in own if stop in self._template.added_tokens.values())]

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        stops = {*self.tokens, self.of_reply.stop} - {""}
        return re.compile("|".join(map(re.escape, sorted(stops, key=lambda stop: (-len(stop), stop)))))

    def cut(self, text: str, is_call: bool) -> str:
        """Ends what the template wrote for a reply where generation would stop."""
        if is_call and self._calls_run_on:
            cause = "the chat template writes no stop token between a call and the next message"
            raise BadRow("template", cause, "Correct the template, or set model.chat_template: chatml")
        if found := self.pattern.search(text):
            return text[: found.end()]
        borrowed = (self.of_call if is_call else self.of_reply).borrowed
        return text + borrowed if borrowed else text.rstrip()

    def _ending(self, reply: Message, last_text: str, follower: Message, usual: Ending | None) -> Ending:
        """Finds how a made-up reply ends. `usual` is how a reply without a call does."""
        template = self._template
        _, is_shown, closing = template.after_question(reply).rpartition(last_text)
        if not is_shown:
            return Ending()
        if self._end_before_trailer and self._end_before_trailer in closing:
            closing = "".join(closing.partition(self._end_before_trailer)[:2])
        written = template.added_tokens_in(closing)
        stops = [*self._models, usual.stop] if usual else self._models
        if stop := next((token for token in written if token in stops), None):
            return Ending(stop)

        following = template.after_question(reply, follower, as_prompt=True).partition(last_text + closing)[2]
        opener = next(iter(template.added_tokens_in(following)), "")
        has_no_closer = bool(usual.borrowed) if usual else not closing
        if opener and following.lstrip().startswith(opener) and (opener in self._models or has_no_closer):
            return Ending(opener, "".join(following.partition(opener)[:2]))
        if usual:
            return self._ending_of_calls(closing, stops)
        if self._end_before_trailer and closing.endswith(self._end_before_trailer):
            return Ending(self._end_before_trailer)
        return Ending(written[-1]) if written else Ending()

    def _ending_of_calls(self, closing: str, stops: list[str]) -> Ending:
        """For a call whose closing has no known stop token. Two calls show whether that ends just one."""
        calls = [made_up_call("First"), made_up_call("Called", CALL_ID[::-1])]
        both = self._template.after_question(CALLING | {"tool_calls": calls})
        first, _, more = both.rpartition("CalledValue" + closing)
        if first and (stop := next((token for token in stops if token and token in more), None)):
            return Ending(stop, "".join(more.partition(stop)[:2]))
        last = "".join(self._template.added_tokens_in(closing)[-1:])
        return Ending(last) if closing.rstrip().endswith(last) and both.count(last) <= 1 else Ending()

    @cached_property
    def _calls_run_on(self) -> bool:
        """Whether the token that opens a message comes after a call, and before any stop token."""
        template, stop = self._template, self.of_reply.stop
        between = template.after_question(REPLY, QUESTION).partition(REPLY["content"])[2]
        after_stop = between.partition(stop)[2].partition(QUESTION["content"])[0] if stop else ""
        openers = [] if self.of_reply.borrowed else template.added_tokens_in(after_stop)[:1]
        closing = self.pattern.split(template.after_question(CALLING).partition("CalledValue")[2])[0]
        return any(opener in closing for opener in openers)

    @cached_property
    def _models(self) -> list[str]:
        """An ordinary token may stop generation too, but it is no part of a template's structure."""
        eos, *others = get_model_stops(self._template.tokenizer)
        return [eos, *(token for token in others if token in self._template.added_tokens.values())]

    @cached_property
    def _end_before_trailer(self) -> str:
        """The tag that ends a turn, if a chat gets more after its last: a generation prompt, or EOS."""
        after_any = self._template.after_question().strip()
        end, between = TAG.match(after_any), self._template.after_question(REPLY, QUESTION)
        is_last_only = (
            after_any not in between.partition(REPLY["content"])[2].partition(QUESTION["content"])[0]
        )
        has_trailer = is_last_only and self._template.after_question(REPLY).rstrip().endswith(after_any)
        return end[0] if end and has_trailer and after_any != end[0] else ""
