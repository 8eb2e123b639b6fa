"""Training a tokenizer. Its config is checked first, and only then is a heavy library loaded."""

import os
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from orchestrator.tokenizer.config import PathLike, TokenizerConfig, load_config
from orchestrator.tokenizer.corpus import write_corpus
from orchestrator.tokenizer.report import TrainedTokenizer
from workers.errors import InputError, RunError, first_line, is_disk_full
from workers.storage import Folder


def train_tokenizer(
    data: PathLike | Sequence[PathLike],
    *,
    output: PathLike | None = None,
    type: str | None = None,
    vocab_size: int | None = None,
    character_coverage: float | None = None,
    max_rows: int | None = None,
    seed: int | None = None,
    special_tokens: Sequence[str] | None = None,
    column: str | None = None,
    encoding: str | None = None,
) -> TrainedTokenizer:
    """Trains SentencePiece, and writes a new folder for both that library and `AutoTokenizer`.

    `data` is one or more files, folders, globs or URIs, or one YAML file with the keys named here, over which
    the arguments win. `type` is unigram (the default), bpe, char or word. `max_rows` takes a sample, which
    `seed` chooses. The folder appears only once both libraries have loaded it and given the same ids.
    """
    config = load_config(**locals())  # the arguments, each under its own name
    if find_spec("sentencepiece") is None:
        fix = "Run: pip install 'lora-orchestrator[sentencepiece]'"
        raise InputError(f"Training a tokenizer needs SentencePiece. {fix}")
    try:
        return _train(config, Path(os.path.realpath(config.output)))
    except InputError as error:  # the readers name a job's keys
        message = str(error).replace("data.columns.text is", "column is")
        raise InputError(message.replace("data.encoding", "--encoding")) from None
    except OSError as error:
        if is_disk_full(error):
            fix = f"Make room for {config.output} and in {tempfile.gettempdir()}"
            raise RunError(f"A disk is full. {fix}.") from None
        fix = "Name another output folder"
        raise InputError(f"{config.output} cannot be written ({first_line(error)}). {fix}.") from None


def _train(config: TokenizerConfig, target: Path) -> TrainedTokenizer:
    from orchestrator.tokenizer import hf_tokenizer, sentencepiece_model

    _check_free(target)
    with Folder(str(target)).staged() as stage, tempfile.TemporaryFile("w+", encoding="utf-8") as sentences:
        corpus, sample = write_corpus(config, sentences)
        model = sentencepiece_model.train(config, sentences)
        sentencepiece_model.save(model, stage)
        hf_tokenizer.save(model, config, stage)
        characters_per_token, unknown_share = hf_tokenizer.compare(stage, config, sample)
        _check_free(target)  # again, since the stage replaces whatever came meanwhile
    if (size := len(model.pieces)) < config.vocab_size and "vocab_size" in config.model_fields_set:
        corpus.notes.append(f"For char, vocab_size is an upper limit, and the data needs only {size:,}.")
    return TrainedTokenizer(
        path=str(target),
        type=config.type,
        vocab_size=size,
        special_tokens={token: id_ for id_, token in enumerate(config.all_special_tokens)},
        characters_per_token=characters_per_token,
        unknown_share=unknown_share,
        **vars(corpus),
    )


def _check_free(target: Path) -> None:
    if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already. Name a new or an empty folder as the output.")
    if target == Path.cwd():
        raise InputError(f"{target} is the current folder, which cannot be replaced. Name one inside it.")
