"""Finds the requests that a user would send for held-out examples, of which shards keep only the tokens."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath

from transformers import PreTrainedTokenizerBase

from orchestrator.dataprep import rows
from orchestrator.dataprep.inputs import open_inputs
from workers.data.example import BadRow, Example
from workers.data.formats.conversations import Conversation
from workers.data.formats.messages import Message, Tool
from workers.data.readers.written_numbers import to_json
from workers.data.sources import find_sources
from workers.data.tokenize.encode import Kept
from workers.data.tokenize.render import Renderer
from workers.errors import InputError
from workers.generation.prompt_defaults import PromptDefaults
from workers.generation.prompts import conversation_of
from workers.generation.replies import PLACEHOLDER_REPLY
from workers.spec import Spec


@dataclass(frozen=True)
class Request:
    """A chat, without the system prompt, tools and format that the file's template should add."""

    messages: list[Message]
    tools: list[Tool]


def find_requests(
    examples: list[Example],
    prompts: list[list[int]],
    tokenizer: PreTrainedTokenizerBase,
    defaults: PromptDefaults,
    spec: Spec,
) -> list[Request | None]:
    """Finds a chat that renders as each prompt: its last message alone, or else its row in `spec`'s files."""
    renderer, found = Renderer(tokenizer, "last"), dict[int, Request]()

    def offer(index: int, chat: Conversation) -> None:
        chat = replace(chat, messages=[*chat.messages[:-1], PLACEHOLDER_REPLY])
        with suppress(BadRow):
            sequence = renderer.render(chat)[-1]
            if sequence.ids[: sequence.reply_start].tolist() == prompts[index]:
                found[index] = _without_defaults(chat, defaults)

    for index, example in enumerate(examples):
        with suppress(InputError):
            offer(index, conversation_of(example.prompt, defaults))
    if wanted := {example.origin: at for at, example in enumerate(examples) if at not in found}:
        with suppress(InputError):  # the files may be gone
            for origin, chat in _read_again(spec, set(wanted)):
                offer(wanted[origin], chat)
    return [found.get(index) for index in range(len(examples))]


def _read_again(spec: Spec, origins: set[str]) -> Iterator[tuple[str, Conversation]]:
    sources, encoder = find_sources(spec.data, spec.dataset_type), open_inputs(spec).encoder
    for keyed in rows.read_sources(spec.data, sources):
        source = sources[keyed.source]
        if (origin := f"{PurePath(source.path).name} {keyed.record.place}") in origins:
            result = encoder.encode(source, keyed.record)
            if isinstance(result, Kept) and isinstance(result.content, Conversation):
                yield origin, result.content


def _without_defaults(chat: Conversation, defaults: PromptDefaults) -> Request:
    messages = chat.messages[:-1]
    if (messages[0]["role"], messages[0]["content"]) == ("system", defaults.system):
        messages = messages[1:]
    if pieces := defaults.prompt_format:
        bare = [
            turn | {"content": turn["content"].removeprefix(pieces[0]).removesuffix(pieces[-1])}
            for turn in messages
        ]
        messages = (
            bare if defaults.with_format(replace(chat, messages=bare)).messages == messages else messages
        )
    return Request(list(map(_as_sent, messages)), [] if chat.tools == defaults.tool_list else chat.tools)


def _as_sent(message: Message) -> Message:
    """In OpenAI's format, where a call's arguments are text."""
    calls = [
        call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
