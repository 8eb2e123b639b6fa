"""Loads the written files as their users will, and compares the two libraries."""

from dataclasses import dataclass
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from orchestrator.specs.errors import shown
from orchestrator.tokenizer.config import Settings
from orchestrator.tokenizer.sentencepiece_model import MODEL
from workers.errors import RunError

_AWKWARD = "  two  spaces,\ta tab\r\n\n\0 <0x41> ▁ \ufdd0 \u2585 🦙 語   "


@dataclass(frozen=True)
class Measured:
    characters_per_token: float
    unknown_share: float


def compare(folder: Path, settings: Settings, sample: list[str]) -> Measured:
    from transformers import AutoTokenizer

    pieces = SentencePieceProcessor(model_proto=(folder / MODEL).read_bytes())
    fast = AutoTokenizer.from_pretrained(str(folder))
    for id_, token in enumerate(settings.markers):
        if fast.encode(token) != [id_] or pieces.piece_to_id(token) != id_:
            raise _fault(f"{token} does not have the id {id_} in both libraries")
    # SentencePiece never finds its control tokens in text, so only what is between them can be compared.
    for text in (part for one in [_AWKWARD, *sample] for part in settings.split_at_markers(one)):
        ids = pieces.encode(text)
        if fast.encode(text) != ids:
            raise _fault(f"the two libraries give different ids for {shown(text)}")
        if settings.is_lossless and not pieces.decode(ids) == fast.decode(ids) == text:
            raise _fault(f"{shown(text)} does not decode to itself")
    tokens = [id_ for text in sample for id_ in fast.encode(text)]
    count = max(len(tokens), 1)
    return Measured(sum(map(len, sample)) / count, tokens.count(pieces.unk_id()) / count)


def _fault(cause: str) -> RunError:
    return RunError(f"The tokenizer failed its check, so nothing was written: {cause}. Try another --type.")
