"""Loads the written files as their users will, and compares the two libraries."""

from pathlib import Path

from sentencepiece import SentencePieceProcessor

from orchestrator.specs.errors import shown
from orchestrator.tokenizer.config import TokenizerConfig
from orchestrator.tokenizer.sentencepiece_model import MODEL
from workers.errors import RunError

_AWKWARD = "  two  spaces,\ta tab\r\n\n\0 <0x41> ▁ \ufdd0 \u2585 🦙 語   "


def compare(folder: Path, config: TokenizerConfig, sample: list[str]) -> tuple[float, float]:
    """Raises if they disagree. Returns the sample's characters per token, and its share of unknown tokens."""
    from transformers import AutoTokenizer

    pieces = SentencePieceProcessor(model_proto=(folder / MODEL).read_bytes())
    fast = AutoTokenizer.from_pretrained(str(folder))
    for id_, token in enumerate(config.all_special_tokens):
        if fast.encode(token) != [id_] or pieces.piece_to_id(token) != id_:
            raise _fault(f"{token} does not have the id {id_} in both libraries")
    # SentencePiece never finds its control tokens in text, so only what is between them can be compared.
    for text in (part for row in [_AWKWARD, *sample] for part in config.split_at_special_tokens(row)):
        ids = pieces.encode(text)
        if fast.encode(text) != ids:
            raise _fault(f"the two libraries give different ids for {shown(text)}")
        if config.is_lossless and not pieces.decode(ids) == fast.decode(ids) == text:
            raise _fault(f"{shown(text)} does not decode to itself")
    tokens = [id_ for text in sample for id_ in fast.encode(text)]
    count = max(len(tokens), 1)
    return sum(map(len, sample)) / count, tokens.count(pieces.unk_id()) / count


def _fault(cause: str) -> RunError:
    return RunError(f"The tokenizer failed its check, so nothing was written: {cause}. Try another --type.")
