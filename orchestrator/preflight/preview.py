"""Examples exactly as they would be trained, without Ray or weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from workers.data.example import ImageFile, TokenSequence
from workers.data.images.decode import ImageRef
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, nothing_left
from workers.spec import Spec


@dataclass(frozen=True)
class PreviewSequence:
    input_ids: list[int]
    weights: list[float]
    spans: list[tuple[str, bool]]  # the text in pieces, and whether each is trained
    images: list[str]  # by name
    filler: str | None  # the token that holds an image's features

    @property
    def short_spans(self) -> list[tuple[str, bool]]:
        """With each run of that token written once, and counted."""
        if not (filler := self.filler):
            return self.spans
        run = re.compile(f"(?:{re.escape(filler)}){{2,}}")
        return [
            (run.sub(lambda found: f"{filler}×{len(found[0]) // len(filler)}", piece), trained)
            for piece, trained in self.spans
        ]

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
    """The first `rows` examples in file order, before any sample or split, and the drops among them."""
    from orchestrator.dataprep.inputs import open_inputs

    inputs = open_inputs(spec)
    records = ((source, record) for source in sources if not source.held_out for record in source.records())
    shown, drops = 0, []
    for row, (source, record) in enumerate(records):
        fate = inputs.encoder.encode(source, record)
        if isinstance(fate, Dropped):
            drops.append(fate)  # held back, so that a file with nothing left gives one message
            continue
        yield from drops
        drops.clear()
        images = [] if isinstance(fate.content, str) else [ImageRef(one).label for one in fate.content.images]
        filler = inputs.encoder.image_processor.filler if inputs.encoder.image_processor else None
        sequences = [_show(one, inputs.tokenizer, images, filler) for one in fate.example.sequences]
        yield PreviewExample(row, sequences, fate.truncated, fate.example.sequences[-1].images)
        if (shown := shown + 1) == rows:
            return
    if not shown:
        raise nothing_left("data.train", drops[0])
    yield from drops


def _show(sequence: TokenSequence, tokenizer: Any, images: list[str], filler: str | None) -> PreviewSequence:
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
    return PreviewSequence(ids, weights, spans, images[: len(sequence.images)], filler)


ShownExample = PreviewExample
