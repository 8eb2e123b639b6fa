"""Writes the files that `AutoTokenizer` loads, and checks that they give the SentencePiece model's ids."""

import json
from itertools import pairwise
from pathlib import Path

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from orchestrator.specs.errors import shown
from orchestrator.tokenizer.config import BOS, EOS, ESCAPES, PAD, RESERVED, SPACE, UNK, TokenizerConfig
from orchestrator.tokenizer.sentencepiece_model import MODEL
from workers.errors import RunError

# Unigram would take the text <0x41> for that byte's piece. No learned piece joins a digit to a letter, so a
# cut after the 0 changes nothing else.
_BYTE_PIECE_START = r"<0(?=x[0-9A-F]{2}>)"
_ESCAPING = [normalizers.Replace(text, escaped) for text, escaped in ESCAPES]
_UNESCAPING = [decoders.Replace(escaped, text) for text, escaped in reversed(ESCAPES)]
_AWKWARD = "  two  spaces,\ta tab\r\n\n\0 <0x41> ▁ \ufdd0 \u2585 🦙 語   "


def save(model: ModelProto, config: TokenizerConfig, folder: Path) -> None:
    tokenizer = _by_word(model) if config.type == "word" else _by_piece(model, config)
    special = [AddedToken(token, special=True, normalized=False) for token in config.all_special_tokens]
    tokenizer.add_special_tokens(special)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": PAD,
        "bos_token": BOS,
        "eos_token": EOS,
        "unk_token": UNK,
        "additional_special_tokens": config.all_special_tokens[len(RESERVED) :],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2) + "\n", encoding="utf-8")


def _by_piece(model: ModelProto, config: TokenizerConfig) -> Tokenizer:
    if config.type == "unigram":
        scores = [(entry.piece, entry.score) for entry in model.pieces]
        tokenizer = Tokenizer(models.Unigram(scores, RESERVED.index(UNK), byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_BYTE_PIECE_START), "merged_with_previous")
    else:
        ids = {entry.piece: id_ for id_, entry in enumerate(model.pieces)}
        merges = _merges([entry.piece for entry in model.pieces if entry.type == entry.NORMAL])
        bpe = models.BPE(ids, merges, unk_token=UNK, fuse_unk=True, byte_fallback=config.is_lossless)
        tokenizer = Tokenizer(bpe)
    tokenizer.normalizer = normalizers.Sequence([*_ESCAPING, normalizers.Replace(" ", SPACE)])
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Replace(SPACE, " ")]
    tokenizer.decoder = decoders.Sequence([*steps, *_UNESCAPING])
    return tokenizer


def _merges(pieces: list[str]) -> list[tuple[str, str]]:
    """Recovers BPE's merges from ranked pieces. A piece forms in any text as it does alone, from one pair."""
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    merges = []
    for piece in pieces:
        parts = list(piece)
        while len(parts) > 2:
            joins = [(ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]
            if not joins:
                break
            at = min(joins)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            merges.append((parts[0], parts[1]))
    return merges


def _by_word(model: ModelProto) -> Tokenizer:
    """Builds a word model on Unigram, which like SentencePiece gives a run of unknown words one id.

    Each word ends in a space here, or Unigram would find a known word at the start of an unknown one.
    """
    scores = [(entry.piece + (" " if entry.type == entry.NORMAL else ""), 0.0) for entry in model.pieces]
    tokenizer = Tokenizer(models.Unigram(scores, RESERVED.index(UNK), byte_fallback=False))
    normalizing = [
        normalizers.Replace("\n", " \n "),
        normalizers.Replace(Regex(r"[ \t\r]+"), " "),
        normalizers.Replace(Regex(r"\A | \z"), ""),
        normalizers.Replace(" ", f" {SPACE}"),
        normalizers.Prepend(SPACE),
        normalizers.Replace(Regex(r"(?<=[^ ])\z"), " "),
    ]
    decoding = [
        decoders.Replace(" ", ""),
        decoders.Replace(UNK, f" {UNK}"),
        decoders.Fuse(),
        decoders.Replace(Regex(rf"\A{SPACE}"), ""),
        decoders.Replace(SPACE, " "),
        decoders.Replace(Regex(" ?\n ?"), "\n"),
    ]
    tokenizer.normalizer = normalizers.Sequence(_ESCAPING + normalizing)
    tokenizer.decoder = decoders.Sequence(decoding + _UNESCAPING)
    return tokenizer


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
