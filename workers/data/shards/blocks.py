"""Pretraining's examples: documents back to back, cut into blocks.

A block starts on the last token of the one before it, so every token but the very first is predicted once.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from workers.data.example import Example, TokenSequence


def block_count(tokens: int, length: int) -> int:
    return -(-max(0, tokens - 1) // (length - 1))


def blocks_of(pieces: Iterable[NDArray[np.int32]], length: int) -> Iterator[Example]:
    pending = np.empty(0, np.int32)
    for piece in pieces:
        pending = np.concatenate([pending, piece])
        while len(pending) >= length:
            yield _block(pending[:length])
            pending = pending[length - 1 :]
    if len(pending) > 1:
        yield _block(pending)


def join_into_blocks(documents: Iterable[Example], length: int) -> Iterator[Example]:
    return blocks_of((document.sequences[0].ids for document in documents), length)


def _block(ids: NDArray[np.int32]) -> Example:
    return Example((TokenSequence(ids, (np.arange(len(ids)) > 0).astype(np.float32)),))
