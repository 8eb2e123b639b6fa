"""The tokens and characters that mean something to both libraries."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from orchestrator.run_folder.folder import expanded
from orchestrator.specs.errors import shown
from orchestrator.specs.yaml_file import Document, read_document
from workers.errors import InputError, nearest
from workers.sections.base import Count, Section, Seed, Text, Texts

PAD, BOS, EOS, UNK = RESERVED = ("<pad>", "<s>", "</s>", "<unk>")  # by id
BYTE_PIECE = r"<0x[0-9A-Fa-f]{2}>"

SPACE = "▁"  # as pieces spell it
# So a ▁ in the text needs another spelling, made of noncharacters. The first of those is escaped too, or
# text that had it would not come back. Applied in this order, and undone in reverse.
ESCAPES = (("\ufdd0", "\ufdd0\ufdd1"), (SPACE, "\ufdd0\ufdd2"))


PathLike = str | os.PathLike[str]

_OUTPUT = "tokenizer"
_LONGEST_TOKEN = 256
_RULES = {
    "data": "a path or a list of paths, such as corpus.txt",
    "output": "a folder's path",
    "type": "unigram, bpe, char or word",
    "vocab_size": "a whole number from 1 to 1,000,000",
    "character_coverage": "a number from 0.98 to 1",
    "max_rows": "a whole number above 0",
    "seed": "a whole number from 0 to 2^63 - 1",
    "special_tokens": 'a list of texts, such as ["<sep>"]',
    "column": "a column's name, as text",
}


class Settings(Section):
    data: Texts
    output: Text
    type: Literal["unigram", "bpe", "char", "word"] = "unigram"
    vocab_size: Annotated[int, Field(ge=1, le=1_000_000)] = 8000
    character_coverage: Annotated[float, Field(ge=0.98, le=1)] | None = None
    max_rows: Count | None = None
    seed: Seed = 0
    special_tokens: list[Text] = Field(default_factory=list)
    column: Text | None = None

    @property
    def is_lossless(self) -> bool:
        """Whether what has no piece is spelt in bytes."""
        return self.type in ("unigram", "bpe")

    @property
    def coverage(self) -> float:
        """Without bytes to fall back on, a rare character that is left out is lost."""
        return self.character_coverage or (0.9995 if self.is_lossless else 1.0)

    @property
    def markers(self) -> list[str]:
        """All special tokens, by id."""
        return list(dict.fromkeys([*RESERVED, *self.special_tokens]))

    def split_at_markers(self, text: str) -> list[str]:
        """The ordinary text between them."""
        longest_first = sorted(self.markers, key=len, reverse=True)
        return [part for part in re.split("|".join(map(re.escape, longest_first)), text) if part]


def load_settings(data: PathLike | Sequence[PathLike], **arguments: Any) -> Settings:
    """Arguments that are None were not given."""
    named = _plain([data] if isinstance(data, str | os.PathLike) else data)
    specs = [one for one in named if str(one).lower().endswith((".yaml", ".yml"))] if _is_list(named) else []
    if specs and len(named) > 1:
        raise InputError(f"{specs[0]} is a spec, so it stands alone. List the data in it, under data.")
    document = _read(expanded(specs[0])) if specs else Document({"output": _OUTPUT})
    given = arguments | {"data": None if specs else named}
    for key, value in given.items():
        if value is not None:
            document.tree[key], document.places[key] = _plain(value), ""
    _anchor_paths(document.tree, Path.cwd())
    try:
        settings = Settings.model_validate(document.tree)
    except ValidationError as error:
        raise _explained(document, error) from None
    _check_rules(settings, document)
    return settings


def _read(path: Path) -> Document:
    document = read_document(path, needs="data, the text to train on")
    for key in document.tree:
        if key not in _RULES:
            match = nearest(key, _RULES)
            fix = f"Did you mean {match}?" if match else f"The keys are {', '.join(_RULES)}."
            raise document.error(key, f"{key} is not a key of a tokenizer's spec. {fix}")
    document.tree = {"output": _OUTPUT} | {
        k: value for k, value in document.tree.items() if value is not None
    }
    _anchor_paths(document.tree, path.absolute().parent)
    return document


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _plain(value: Any) -> Any:
    if _is_list(value):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _anchor_paths(tree: dict[str, Any], base: Path) -> None:
    tree["output"] = _anchored(tree["output"], base)
    if paths := tree.get("data"):
        tree["data"] = [_anchored(one, base, True) for one in (paths if _is_list(paths) else [paths])]


def _anchored(path: Any, base: Path, may_be_pattern: bool = False) -> Any:
    if not (path and isinstance(path, str)) or "://" in path:
        return path
    if may_be_pattern and glob.has_magic(path) and not (base / path).exists():
        base = Path(glob.escape(str(base)))  # brackets in the folder's name are not part of the pattern
    return os.path.normpath(base / expanded(path))


def _explained(document: Document, error: ValidationError) -> InputError:
    key = str(error.errors()[0]["loc"][0])
    if key not in document.tree:
        return document.error(key, f"{key} is required. Give {_RULES[key]}.")
    return document.error(key, f"{key} is {shown(document.tree[key])}. Give {_RULES[key]}.")


def _check_rules(settings: Settings, document: Document) -> None:
    if "://" in settings.output:
        raise document.error("output", f"output is {settings.output}, a URL. Name a folder on this machine.")
    if "seed" in document.tree and not settings.max_rows:
        raise document.error(
            "seed",
            "seed chooses the sample, and without max_rows all rows are used. Set that, or remove seed.",
        )
    for token in settings.special_tokens:
        if not token.isprintable() or " " in token or SPACE in token:
            fault = f"with whitespace, {SPACE} or a control character in it"
        elif re.fullmatch(BYTE_PIECE, token):
            fault = "which is how a byte is spelt"
        elif not 2 <= len(token) <= _LONGEST_TOKEN:
            fault = f"which is not 2 to {_LONGEST_TOKEN} characters long"
        else:
            continue
        raise document.error(
            "special_tokens", f"special_tokens has {shown(token)}, {fault}. Use one such as <sep>."
        )
