"""Examples exactly as they would be trained, without Ray or weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from orchestrator.dataprep.rows import encode_records, read_sources
from workers.data.example import ImageFile, TokenSequence
from workers.data.images.decode import ImageRef
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, all_dropped_error
from workers.spec import Spec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class PreviewSequence:
    input_ids: list[int]
    weights: list[float]
    spans: list[tuple[str, bool]]  # the text in pieces, and whether each is trained
    images: list[str]  # by name
    image_token: str | None  # the token that holds an image's features

    @property
    def short_spans(self) -> list[tuple[str, bool]]:
        """The spans, with each run of image tokens written once and counted."""
        if not (token := self.image_token):
            return self.spans
        run = re.compile(f"(?:{re.escape(token)}){{2,}}")
        shorten = partial(run.sub, lambda found: f"{token}×{len(found[0]) // len(token)}")
        return [(shorten(piece), trained) for piece, trained in self.spans]

    def to_dict(self) -> dict[str, Any]:
        return {
            "input_ids": self.input_ids,
            "weights": self.weights,
            "text": "".join(piece for piece, _ in self.spans),
            "trained": [piece for piece, trained in self.spans if trained],
        } | ({"images": self.images} if self.images else {})


@dataclass(frozen=True)
class PreviewExample:
    row: int
    sequences: list[PreviewSequence]
    truncated: bool
    images: tuple[ImageFile, ...]


def preview(spec: Spec, sources: list[Source], rows: int | None) -> Iterator[PreviewExample | Dropped]:
    """Yields the first `rows` examples in file order, with no sampling or split, and any drops among them."""
    from orchestrator.dataprep.inputs import open_inputs

    inputs = open_inputs(spec)
    processor = inputs.encoder.image_processor
    image_token = processor.image_token if processor else None
    records = read_sources(spec.data, [source for source in sources if not source.held_out])
    shown, drops = 0, []
    for row, (_, result) in enumerate(encode_records(inputs.encoder, sources, records)):
        if isinstance(result, Dropped):
            drops.append(result)  # held back, so that a file with nothing left gives one message
            continue
        yield from drops
        drops.clear()
        written = [] if isinstance(result.content, str) else result.content.images
        labels = [ImageRef(name).label for name in written]
        sequences = result.example.sequences
        decoded = [_decode(sequence, inputs.tokenizer, labels, image_token) for sequence in sequences]
        yield PreviewExample(row, decoded, result.truncated, sequences[-1].images)
        if (shown := shown + 1) == rows:
            return
    if not shown:
        raise all_dropped_error("data.train", drops[0])
    yield from drops


def _decode(
    sequence: TokenSequence, tokenizer: "PreTrainedTokenizerBase", images: list[str], image_token: str | None
) -> PreviewSequence:
    ids, weights = sequence.ids.tolist(), sequence.weights.tolist()
    spans, end, before = [], 0, ""
    for trained, run in groupby(weights, key=bool):
        # Decoded with all that precedes it, since a span decoded alone can lose its leading space.
        end += len(list(run))
        so_far = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        if end < len(ids):
            so_far = so_far.rstrip("\ufffd")  # a character split over two spans goes to the later one
        spans.append((so_far[len(before) :], trained))
        before = so_far
    return PreviewSequence(ids, weights, spans, images[: len(sequence.images)], image_token)
