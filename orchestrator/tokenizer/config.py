"""A tokenizer's spec, and the tokens and characters that SentencePiece and `tokenizers` must agree on."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError

from orchestrator.run_folder.folder import expanded
from orchestrator.specs.document import Document, anchored, plain
from orchestrator.specs.errors import shown
from orchestrator.specs.yaml_file import read_document
from workers.errors import InputError, nearest
from workers.sections.base import Count, Section, Seed, Text, Texts, as_list
from workers.storage.encodings import codec_name
from workers.tasks.base import Faults

PAD, BOS, EOS, UNK = RESERVED = ("<pad>", "<s>", "</s>", "<unk>")  # by id
BYTE_PIECE = r"<0x[0-9A-Fa-f]{2}>"

SPACE = "▁"  # as pieces spell it
# So a ▁ in the text needs another spelling, made of noncharacters. The first of those is escaped too, or
# text that had it would not come back. Applied in this order, and undone in reverse.
ESCAPES = (("\ufdd0", "\ufdd0\ufdd1"), (SPACE, "\ufdd0\ufdd2"))

PathLike = str | os.PathLike[str]

_OUTPUT = "tokenizer"
_Type = Literal["unigram", "bpe", "char", "word"]


class TokenizerConfig(Section):
    """The keys of a tokenizer's spec. An error in one quotes its description."""

    data: Texts = Field(description="a path or a list of paths, such as corpus.txt")
    output: Text = Field(description="a folder's path")
    type: _Type = Field("unigram", description="unigram, bpe, char or word")
    vocab_size: int = Field(8000, ge=1, le=1_000_000, description="a whole number from 1 to 1,000,000")
    character_coverage: float | None = Field(None, ge=0.98, le=1, description="a number from 0.98 to 1")
    max_rows: Count | None = Field(None, description="a whole number above 0")
    seed: Seed = Field(0, description="a whole number from 0 to 2^63 - 1")
    special_tokens: list[Text] = Field([], description='a list of texts, such as ["<sep>"]')
    column: Text | None = Field(None, description="a column's name, as text")
    encoding: Annotated[Text, AfterValidator(codec_name)] | None = Field(
        None, description="the name of an encoding, such as cp1252"
    )

    @property
    def is_lossless(self) -> bool:
        """Whether it has byte fallback, so that any text decodes to itself."""
        return self.type in ("unigram", "bpe")

    @property
    def all_special_tokens(self) -> list[str]:
        """The reserved tokens and the user's, in the order of their ids."""
        return list(dict.fromkeys([*RESERVED, *self.special_tokens]))

    def split_at_special_tokens(self, text: str) -> list[str]:
        """Returns the ordinary text between special tokens."""
        longest_first = sorted(self.all_special_tokens, key=len, reverse=True)
        return [part for part in re.split("|".join(map(re.escape, longest_first)), text) if part]


def load_config(data: PathLike | Sequence[PathLike], **arguments: Any) -> TokenizerConfig:
    """Reads the spec file that `data` may name, and overrides it with the arguments that are not None."""
    paths = as_list(plain(data))
    specs = [path for path in paths if str(path).lower().endswith((".yaml", ".yml"))]
    if specs and len(paths) > 1:
        raise InputError(f"{specs[0]} is a spec, so it stands alone. List the data in it, under data.")
    document = _read(expanded(specs[0])) if specs else Document({"output": _OUTPUT, "data": paths})
    document.override(_without_none(arguments), place="")
    _anchor_paths(document.tree, Path.cwd())
    try:
        config = TokenizerConfig.model_validate(document.tree)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        value = shown(document.tree[key]) if key in document.tree else "required"
        rule = TokenizerConfig.model_fields[key].description
        raise document.error(key, f"{key} is {value}. Give {rule}.") from None
    document.raise_first(_check_rules(config))
    return config


def _read(path: Path) -> Document:
    document = read_document(path, needs="data, the text to train on")
    for key in document.tree:
        if key not in (known := TokenizerConfig.model_fields):
            match = nearest(key, known)
            fix = f"Did you mean {match}?" if match else f"The keys are {', '.join(known)}."
            raise document.error(key, f"{key} is not a key of a tokenizer's spec. {fix}")
    document.tree = {"output": _OUTPUT} | _without_none(document.tree)
    _anchor_paths(document.tree, path.absolute().parent)
    return document


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _anchor_paths(tree: dict[str, Any], base: Path) -> None:
    tree["output"] = anchored(tree["output"], base)
    if paths := tree.get("data"):
        tree["data"] = anchored(as_list(paths), base, may_be_glob=True)


def _check_rules(config: TokenizerConfig) -> Faults:
    if "://" in config.output:
        yield "output", f"is {config.output}, a URL. Name a folder on this machine"
    if "seed" in config.model_fields_set and not config.max_rows:
        yield "seed", "chooses the sample, and without max_rows all rows are used. Set that, or remove seed"
    for token in config.special_tokens:
        if not token.isprintable() or " " in token or SPACE in token:
            fault = f"with whitespace, {SPACE} or a control character in it"
        elif re.fullmatch(BYTE_PIECE, token):
            fault = "which is how a byte is spelt"
        elif not 2 <= len(token) <= 256:
            fault = "which is not 2 to 256 characters long"
        else:
            continue
        yield "special_tokens", f"has {shown(token)}, {fault}. Use one such as <sep>"
