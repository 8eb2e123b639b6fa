"""SentencePiece's side: its options, its errors, and the `.model` and `.vocab` files."""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto

from orchestrator.text import printable
from orchestrator.tokenizer.config import BOS, EOS, ESCAPES, PAD, RESERVED, SPACE, UNK, TokenizerConfig
from orchestrator.tokenizer.corpus import SENTENCE_CHARACTERS
from workers.errors import InputError, RunError

MODEL, VOCAB = "tokenizer.model", "tokenizer.vocab"

_THREADS = 8  # not the machine's count, since it decides the order of sums and so the vocabulary
_SCORE_STEP = 1 / 64
_ESCAPES_UNDONE = [(escaped, text) for text, escaped in ESCAPES]
# For words, all other whitespace is a space, and a line end is a word.
_WORD_RULES = [("\t", " "), ("\r", " "), ("\n", " \n ")]
_WORD_RULES_UNDONE = [(" \n ", "\n"), (" \n", "\n"), ("\n ", "\n")]


def train(config: TokenizerConfig, sentences: IO[str]) -> ModelProto:
    fixed = len(config.all_special_tokens) + (256 if config.is_lossless else 0)  # one for each byte
    if config.vocab_size <= fixed and not config.is_lossless:
        fault = f"but the special tokens alone need {fixed}"
        raise InputError(f"vocab_size is {config.vocab_size}, {fault}. Raise it.")
    # With room for the fixed pieces, the trainer gets far enough to say how many it needs.
    options = _options(config) | {"vocab_size": max(config.vocab_size, fixed)}
    sentences.seek(0)
    with tempfile.NamedTemporaryFile("w") as file:  # many special tokens would not fit in an argument
        print(json.dumps(options), file=file, flush=True)
        command = [sys.executable, "-P", str(Path(__file__).with_name("trainer.py")), file.name]
        done = subprocess.run(command, stdin=sentences, capture_output=True, check=False)
    if done.returncode:
        raise _explained(config, done.stderr.decode(errors="replace"), done.returncode)
    model = ModelProto.FromString(done.stdout)
    _round_scores(model)
    return model


def save(model: ModelProto, folder: Path) -> None:
    (folder / MODEL).write_bytes(model.SerializeToString())
    # SentencePiece's own writer would let a piece's tab or line end break the table.
    spelt = (printable(entry.piece).replace("\n", r"\n").replace("\t", r"\t") for entry in model.pieces)
    lines = [f"{text}\t{entry.score:.9g}\n" for text, entry in zip(spelt, model.pieces, strict=True)]
    (folder / VOCAB).write_text("".join(lines), encoding="utf-8")


def _options(config: TokenizerConfig) -> dict[str, Any]:
    by_word = config.type == "word"
    options = {
        "model_type": config.type,
        # Without byte fallback, a character that is not covered would be lost.
        "character_coverage": config.character_coverage or (0.9995 if config.is_lossless else 1.0),
        "byte_fallback": config.is_lossless,
        # A word model would make two tokens of each user-defined one, with and without a space.
        "control_symbols" if by_word else "user_defined_symbols": config.all_special_tokens[len(RESERVED) :],
        "required_chars": SPACE + "\n\t",
        "allow_whitespace_only_pieces": True,
        "max_sentence_length": 8 * SENTENCE_CHARACTERS,  # in bytes
        "num_threads": _THREADS,
        "minloglevel": 2,
        "normalizer": {
            "norm_map": [*ESCAPES, *(_WORD_RULES if by_word else [])],
            "escape_whitespaces": True,
            # Otherwise a text's first word would differ from the same word anywhere else.
            "add_dummy_prefix": by_word,
            "remove_extra_whitespaces": by_word,
        },
        "denormalizer": {
            "norm_map": [*_ESCAPES_UNDONE, *(_WORD_RULES_UNDONE if by_word else [])],
            "escape_whitespaces": False,
            "add_dummy_prefix": False,
            "remove_extra_whitespaces": False,
        },
    }
    for name, token in {"pad": PAD, "bos": BOS, "eos": EOS, "unk": UNK}.items():
        options |= {f"{name}_id": RESERVED.index(token), f"{name}_piece": token}
    return options | {"unk_surface": f" {UNK}" if by_word else UNK}


def _round_scores(model: ModelProto) -> None:
    """Makes sums of scores exact, so that SentencePiece (float32) and `tokenizers` (float64) tie alike."""
    lowest = min(entry.score for entry in model.pieces if math.isfinite(entry.score))
    for entry in model.pieces:  # a required character that the data lacks may have the score -inf
        entry.score = round(max(entry.score, lowest) / _SCORE_STEP) * _SCORE_STEP


def _explained(config: TokenizerConfig, log: str, status: int) -> InputError | RunError:
    size = f"vocab_size is {config.vocab_size:,}"
    if most := re.search(r"Vocabulary size too high.*<= (\d+)", log):
        more = "raise max_rows" if config.max_rows else "add data"
        fault = f"this data yields at most {int(most[1]):,} {config.type} tokens"
        return InputError(f"{size}, but {fault}. Set --vocab-size {most[1]} or less, or {more}.")
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", log):
        fault = f"the special tokens, the 256 bytes and the data's characters need {int(least[1]):,}"
        return InputError(f"{size}, but {fault}. Set --vocab-size above that, or lower --character-coverage.")
    cause = printable(log.strip().rpartition("\n")[2]) or f"status {status}"
    return RunError(f"SentencePiece's trainer stopped ({cause}). If memory ran out, set --max-rows.")
