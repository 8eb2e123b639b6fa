"""Pretraining's examples: documents back to back, cut into blocks.

A block starts on the last token of the one before it, so every token but the very first is predicted once.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from workers.data.example import Example, TokenSequence
from workers.data.packing.prefix_tree import Ids


def block_count(tokens: int, length: int) -> int:
    return -(-max(0, tokens - 1) // (length - 1))


def blocks_of(pieces: Iterable[Ids], length: int) -> Iterator[Example]:
    held = np.empty(0, np.int32)
    for piece in pieces:
        held = np.concatenate([held, piece])
        while len(held) >= length:
            yield _block(held[:length])
            held = held[length - 1 :]
    if len(held) > 1:
        yield _block(held)


def join_into_blocks(documents: Iterable[Example], length: int) -> Iterator[Example]:
    return blocks_of((document.sequences[0].ids for document in documents), length)


def _block(ids: Ids) -> Example:
    return Example((TokenSequence(ids, (np.arange(len(ids)) > 0).astype(np.float32)),))


joined = join_into_blocks
