"""The files that `AutoTokenizer` loads, built to give the same ids as the SentencePiece model."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from orchestrator.tokenizer.config import BOS, EOS, ESCAPES, PAD, RESERVED, SPACE, UNK, Settings

# Unigram would take the text <0x41> for that byte's piece. No learned piece joins a digit to a letter, so a
# cut after the 0 changes nothing else.
_BYTE_PIECE_START = r"<0(?=x[0-9A-F]{2}>)"


def save(model: Any, settings: Settings, folder: Path) -> None:
    tokenizer = _by_word(model) if settings.type == "word" else _by_piece(model, settings)
    tokenizer.add_special_tokens(
        [AddedToken(one, special=True, normalized=False) for one in settings.markers]
    )
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": PAD,
        "bos_token": BOS,
        "eos_token": EOS,
        "unk_token": UNK,
        "additional_special_tokens": settings.markers[len(RESERVED) :],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _by_piece(model: Any, settings: Settings) -> Any:
    if settings.type == "unigram":
        scores = [(one.piece, one.score) for one in model.pieces]
        tokenizer = Tokenizer(models.Unigram(scores, RESERVED.index(UNK), byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_BYTE_PIECE_START), "merged_with_previous")
    else:
        ids = {one.piece: id_ for id_, one in enumerate(model.pieces)}
        learned = [one.piece for one in model.pieces if one.type == one.NORMAL]
        tokenizer = Tokenizer(
            models.BPE(
                ids, _merges(learned), unk_token=UNK, fuse_unk=True, byte_fallback=settings.is_lossless
            )
        )
    tokenizer.normalizer = normalizers.Sequence([*_escaping(), normalizers.Replace(" ", SPACE)])
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Replace(SPACE, " ")]
    tokenizer.decoder = decoders.Sequence([*steps, *_unescaping()])
    return tokenizer


def _merges(pieces: list[str]) -> list[tuple[str, str]]:
    """SentencePiece ranks pieces, not pairs. A piece forms in any text as it does alone, so from one pair."""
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


def _by_word(model: Any) -> Any:
    """SentencePiece gives a run of unknown words one id, as Unigram does and WordLevel cannot.

    Each word ends in a space here, or Unigram would find a known word at the start of an unknown one.
    """
    scores = [(one.piece + " " * (one.type == one.NORMAL), 0.0) for one in model.pieces]
    tokenizer = Tokenizer(models.Unigram(scores, RESERVED.index(UNK), byte_fallback=False))
    tokenizer.normalizer = normalizers.Sequence(
        [
            *_escaping(),
            normalizers.Replace("\n", " \n "),
            normalizers.Replace(Regex(r"[ \t\r]+"), " "),
            normalizers.Replace(Regex(r"\A | \z"), ""),
            normalizers.Replace(" ", f" {SPACE}"),
            normalizers.Prepend(SPACE),
            normalizers.Replace(Regex(r"(?<=[^ ])\z"), " "),
        ]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(" ", ""),
            decoders.Replace(UNK, f" {UNK}"),
            decoders.Fuse(),
            decoders.Replace(Regex(rf"\A{SPACE}"), ""),
            decoders.Replace(SPACE, " "),
            decoders.Replace(Regex(" ?\n ?"), "\n"),
            *_unescaping(),
        ]
    )
    return tokenizer


def _escaping() -> list[Any]:
    return [normalizers.Replace(text, escaped) for text, escaped in ESCAPES]


def _unescaping() -> list[Any]:
    return [decoders.Replace(escaped, text) for text, escaped in reversed(ESCAPES)]
