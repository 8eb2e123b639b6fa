"""Turns a conversation or plain text into tokens, and marks the ones to train.

Templates rarely say where a reply is, so each reply is rendered as inference would meet it: the
generation prompt for the messages before it, then whatever the template adds for the reply, up to
its stop token. Replies whose contexts extend one another share a sequence.
"""

import os
from functools import cached_property
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from workers.data.example import BadRow, TokenSequence
from workers.data.shapes import Conversation, Message
from workers.errors import InputError, first_line

_FIX_TEMPLATE = "Change the row or model.chat_template"


class Renderer:
    def __init__(self, tokenizer: Any, train_on: str) -> None:
        self._tokenizer = tokenizer
        self._train_on = train_on
        self._shown_roles: set[tuple[str, ...]] = set()

    def render(self, content: Conversation | str) -> list[TokenSequence]:
        if isinstance(content, str):
            ids = self._stopped(self._with_bos(self._encode(content)))
            return [TokenSequence.of(ids, [1.0] * len(ids))]
        messages = content.messages
        first_user = [message["role"] for message in messages].index("user")
        replies = [i for i in range(first_user, len(messages)) if messages[i]["role"] == "assistant"]
        if self._tokenizer.chat_template:
            self._check_roles_are_shown(tuple(message["role"] for message in messages))
            replies = replies if self._train_on == "assistant" else replies[-1:]
            return self._merge([self._chat_turn(messages[: index + 1]) for index in replies])
        return self._merge([self._bare_turn(messages)])

    def _merge(self, turns: list[tuple[list[int], list[int]]]) -> list[TokenSequence]:
        sequences: list[TokenSequence] = []
        for prompt, reply in turns:
            weights = [float(self._train_on == "all")] * len(prompt)
            if sequences and prompt[: len(sequences[-1])] == sequences[-1].ids.tolist():
                earlier = sequences.pop()
                weights[: len(earlier)] = earlier.weights.tolist()
            sequences.append(TokenSequence.of(prompt + reply, weights + [1.0] * len(reply), len(prompt)))
        return sequences

    def _bare_turn(self, messages: list[Message]) -> tuple[list[int], list[int]]:
        if [message["role"] for message in messages] != ["user", "assistant"]:
            raise InputError(
                "model.chat_template: there is no chat template, so a system prompt or a longer "
                "conversation cannot be shown. Name a .jinja file, or use an instruction-tuned model."
            )
        prompt, reply = self._split(messages[0]["content"], messages[1]["content"])
        return self._with_bos(prompt), self._stopped(reply)

    def _chat_turn(self, messages: list[Message]) -> tuple[list[int], list[int]]:
        prompt, whole = self._apply(messages[:-1], generation_prompt=True), self._apply(messages)
        stop, tail = self._closing
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
            reply = reply.removesuffix(tail) if reply.endswith(stop + tail) else reply.rstrip()
        else:
            # The generation prompt starts the reply itself, as with a forced "<think>".
            forced = prompt[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
            reply = messages[-1]["content"].removeprefix(forced) + stop
        prompt_ids, reply_ids = self._split(prompt, reply)
        return prompt_ids, self._stopped(reply_ids)

    def _split(self, prompt: str, reply: str) -> tuple[list[int], list[int]]:
        """Tokenizes so that the prompt keeps the ids it has alone, even if a token would span the join."""
        prompt_ids = self._encode(prompt)
        # Encoded alone, a reply may gain a leading space, so it goes behind something that will not merge.
        for anchor in (prompt, "\n", self._tokenizer.eos_token):
            anchor_ids = prompt_ids if anchor is prompt else self._encode(anchor)
            joined = self._encode(anchor + reply)
            if joined[: len(anchor_ids)] == anchor_ids:
                return prompt_ids, joined[len(anchor_ids) :]
        return prompt_ids, self._encode(reply)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.bos else self.bos + ids

    def _stopped(self, ids: list[int]) -> list[int]:
        return ids if ids and ids[-1] in self.stop_ids else [*ids, self._tokenizer.eos_token_id]

    @cached_property
    def bos(self) -> list[int]:
        """What the tokenizer puts before a text when it is called in the usual way."""
        first = self._tokenizer.encode("a")[:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    @cached_property
    def _markers(self) -> set[int]:
        added = self._tokenizer.added_tokens_decoder
        return {id_ for id_, token in added.items() if token.content.strip()}

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokens that end a reply."""
        closing = self._encode(self._closing[0]) if self._tokenizer.chat_template else []
        return {self._tokenizer.eos_token_id, *(self._markers & set(closing[-1:]))}

    @cached_property
    def _closing(self) -> tuple[str, str]:
        """What the template writes after a reply: up to and including the stop token, and the rest."""
        exchange = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply0"}]
        closing = self._apply(exchange).rpartition("Reply0")[2]
        for id_ in self._encode(closing):
            if id_ in self._markers:
                before, stop, tail = closing.partition(self._tokenizer.convert_ids_to_tokens(id_))
                return before + stop, tail
        return closing.rstrip(), closing[len(closing.rstrip()) :]

    def _check_roles_are_shown(self, roles: tuple[str, ...]) -> None:
        if roles in self._shown_roles:
            return
        text = self._apply([{"role": role, "content": f"Message{i}."} for i, role in enumerate(roles)])
        for index, role in enumerate(roles):
            if f"Message{index}." not in text:
                raise BadRow("template", f"the chat template leaves out the {role} message", _FIX_TEMPLATE)
        self._shown_roles.add(roles)

    def _apply(self, messages: list[Message], generation_prompt: bool = False) -> str:
        options = self._tokenizer.init_kwargs.get("chat_template_kwargs", {})
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generation_prompt, **options
            )
        except TemplateSyntaxError as error:
            raise InputError(
                f"model.chat_template line {error.lineno}: {first_line(error)}. Correct the template."
            ) from None
        except (TemplateError, TypeError) as error:
            cause = f"the chat template refuses this conversation ({first_line(error)})"
            raise BadRow("template", cause, _FIX_TEMPLATE) from None
        return str(text)
