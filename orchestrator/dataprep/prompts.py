"""Tells which rows have the same prompt, from a hash of each of their user messages.

A row's prompt is its first user message that is no stock opening. A stock opening, such as a greeting or a
few-shot example, is one from which many different chats go on. The usual greetings need only one.
"""

import hashlib
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from orchestrator.dataprep.subsample import Flags, Numbers, hash_keys
from workers.data.tokenize.encode import Kept
from workers.storage import hashed

# A real question may have several follow-ups, so a stock opening leads to more than this share of the chats,
# within these limits.
_STOCK_SHARE, _STOCK_LIMITS = 0.05, (8, 50)
_GREETING = re.compile(
    r"\W{0,9}(hi+|hello+|hey+|hiya|howdy|greetings|good (morning|afternoon|evening|day)"
    r"|hola|bonjour|salut|hallo|ciao|ol[aá]|привет|你好|您好|こんにちは|안녕하세요)( there)?\W{0,9}",
    re.IGNORECASE,
)


def message_hashes(row: Kept) -> list[int]:
    """Hashes each user message. Questions about one image belong together, so images take their place."""
    if isinstance(row.content, str):
        return [hashed(row.content)]
    if images := row.example.sequences[-1].images:
        return [hashed(image.name) for image in images]
    asked = (message["content"] for message in row.content.messages if message["role"] == "user")
    return hashes_after(row.content.opening[:-1], asked)


def hashes_after(preamble: list[str], messages: Iterable[str]) -> list[int]:
    """Hashes user messages together with what precedes the first, such as the system prompt.

    A greeting's hash is negative.
    """
    context = hashed(preamble)
    return [hashed(context, message) * (-1 if _GREETING.fullmatch(message) else 1) for message in messages]


def tokens_hash(ids: Iterable[NDArray[np.int32]], images: Iterable[str] = ()) -> int:
    content = b"".join(part.tobytes() for part in ids) + "".join(images).encode()
    return int(hashlib.blake2b(content, digest_size=7).hexdigest(), 16)


class Prompts:
    """The prompts of some rows. `messages` has all their hashes back to back, `counts[row]` for each row."""

    def __init__(self, messages: Numbers, counts: Numbers) -> None:
        self._messages, self._counts = messages, counts
        starts = counts.cumsum() - counts
        self._prefixes = _prefix_hashes(messages, starts, counts)
        self._whole = self._prefixes[starts + counts - 1]
        stock = np.isin(self._prefixes, self._stock_openings(starts + counts - 1))
        skipped, rows = np.zeros_like(counts), np.arange(len(counts))
        while len(rows := rows[stock[starts[rows] + skipped[rows]]]):
            skipped[rows] += 1
            rows = rows[skipped[rows] < counts[rows]]
        self.has_stock_opening: Flags = skipped > 0
        self.is_only_stock: Flags = skipped == counts
        self.prompt: Numbers = messages[starts + np.minimum(skipped, counts - 1)]

    def hashes(self, rows: Flags) -> Numbers:
        """Returns the hashes by which `among` knows these rows, and the chats that are a start of one."""
        prefixes = self._prefixes[rows.repeat(self._counts)]
        return np.concatenate([self.prompt[rows & ~self.is_only_stock], prefixes])

    def among(self, hashes: Numbers) -> Flags:
        return np.isin(self.prompt, hashes) | np.isin(self._whole, hashes)

    def having_prompt_of(self, row: int) -> Flags:
        """Marks the rows that have this row's prompt as one of their messages."""
        return np.logical_or.reduceat(
            self._messages == self.prompt[row], self._counts.cumsum() - self._counts
        )

    def _stock_openings(self, lasts: Numbers) -> Numbers:
        """Counts only distinct whole chats, since one chat may be there again for each of its turns."""
        goes_on = np.full(len(self._prefixes), True)
        goes_on[lasts] = False
        if not goes_on.any():
            return self._prefixes[:0]
        is_chat = np.full(len(lasts), False)
        is_chat[np.unique(self._whole, return_index=True)[1]] = True
        is_chat &= ~np.isin(self._whole, self._prefixes[goes_on])
        passed = self._prefixes[goes_on & is_chat.repeat(self._counts)]
        openings, followers = np.unique(passed, return_counts=True)
        chats = is_chat.sum()
        many = max(2, min(chats / 4, np.clip(_STOCK_SHARE * chats, *_STOCK_LIMITS)))
        return np.concatenate([openings[followers > many], self._prefixes[goes_on & (self._messages < 0)]])


def _prefix_hashes(messages: Numbers, starts: Numbers, counts: Numbers) -> Numbers:
    """Hashes each message together with those before it in its row."""
    prefixes, places, left = hash_keys(messages, 2), starts, counts
    while (longer := left > 1).any():
        places, left = places[longer] + 1, left[longer] - 1
        prefixes[places] = hash_keys(prefixes[places - 1] ^ messages[places], 2)
    return prefixes


def has_several_prompts(rows: list[Kept]) -> bool:
    """Whether some of these rows could be held out from the others."""
    hashes = [message_hashes(row) for row in rows]
    return len(set(Prompts(np.concatenate(hashes), np.array(list(map(len, hashes)))).prompt)) > 1
