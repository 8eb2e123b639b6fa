"""Finds the tokens that open and end a model's turns, which a row's own text must not supply."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.tokenize.chat_template import ChatTemplate
from workers.data.tokenize.thoughts import Thoughts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

USUAL_MARKERS = re.compile(r"<\|\w+\|>|\[/?INST\]|<(?:start|end)_of_turn>|<</?SYS>>")
# A base model has its chat tokens without a template, and a template of the user's may not write them.
_TURN_NAMES = re.compile(
    r"\W+(im_(start|end|sep)|(begin|start|end)_?of_?(text|turn)|eo[tm]_id|(start|end)_header_id|inst"
    r"|system|user|assistant|end)\W+",
    re.IGNORECASE,
)
# These stand inside a message. Gemma's channel holds its reasoning.
_CONTENT_NAMES = re.compile(
    r"think|thought|reason|<\|channel>|<channel\|>|image|img|vision|video|audio", re.I
)


class TurnMarkers:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token
        self._has_template = bool(tokenizer.chat_template)
        self.markers = _find_markers(tokenizer)
        longest_first = sorted(self.markers, key=lambda marker: (-len(marker), marker))
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def check(self, content: Conversation | str) -> None:
        """Refuses text that would become a marker, except where it stands in for the one that is added."""
        texts = list(strings_in(content))
        if isinstance(content, str) or not self._has_template:
            texts[0] = texts[0].removeprefix(self._bos)
            texts[-1] = texts[-1].removesuffix(self._eos)
        if found := self._pattern.search("\0".join(texts)):
            cause = f"the text has {found[0]}, which the model reads as the start or end of a turn or text"
            fix = "Remove it, or set data.special_tokens: allow if it is meant"
            raise BadRow("special_tokens", cause, fix)


def strings_in(value: Any) -> Iterator[str]:
    """Yields all that a template may write of a row: its contents, reasoning, calls and tools."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Conversation):
        for message in value.messages:
            yield from strings_in([part for key, part in message.items() if key != "role"])
        yield from strings_in(value.tools)
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _find_markers(tokenizer: "PreTrainedTokenizerBase") -> frozenset[str]:
    """Leaves out the tags of calls and reasoning, such as <tool_call>, and tokens that the user added."""
    source = str(tokenizer.chat_template or "")
    template = ChatTemplate(tokenizer)
    in_chats, with_tools = template.frames if source else ("", "")
    markers = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} - {tokenizer.unk_token}
    markers |= {tokenizer.eos_token, *USUAL_MARKERS.findall(in_chats)}  # some are several tokens
    for token in tokenizer.added_tokens_decoder.values():
        text = token.content
        is_control = token.special or text.startswith(("<|", "<\N{FULLWIDTH VERTICAL LINE}"))
        if text in in_chats or (is_control and (text in source + with_tools or _TURN_NAMES.fullmatch(text))):
            markers.add(text)
    trained = tokenizer.init_kwargs.get("trained_tokens", [])
    markers -= {text for text in trained if text not in source + in_chats}
    if source and (thought := Thoughts(template).tags):
        markers -= {thought.opener, thought.closer}
    # Some vocabularies list words, punctuation or whitespace among their added tokens.
    tags = (text for text in markers if text and re.search(r"\w[^\w\s]|[^\w\s]\w|<\|", text))
    return frozenset(text for text in tags if not _CONTENT_NAMES.search(text))
