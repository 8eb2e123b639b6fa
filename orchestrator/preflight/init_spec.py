"""`init`: a commented spec, fitted to the first rows of the data."""

import json
import os
import re
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.dataprep.image_detection import have_images, with_images
from orchestrator.dataprep.prompts import has_several_prompts
from orchestrator.dataprep.rows import encode_records, read_sources
from orchestrator.dataprep.sources import resolve_sources
from orchestrator.preflight.column_guess import Setting, guess_mapping, guess_other_columns
from orchestrator.preflight.label_guess import count_labels
from orchestrator.reporting.console import source_lines
from orchestrator.run_folder.folder import expanded
from orchestrator.specs import load_spec
from orchestrator.specs.yaml_file import yaml
from orchestrator.text import printable
from workers.data.formats.conversations import MARKED_BAD
from workers.data.readers.record import REPEATED_HEADER
from workers.data.sources import Source, find_sources
from workers.data.tokenize.chat_template import ChatTemplate
from workers.data.tokenize.encode import Dropped, Kept, all_dropped_error
from workers.data.tokenize.replies import ReplyRenderer
from workers.errors import InputError
from workers.sections import Lora, Train
from workers.spec import Spec
from workers.tasks.classify import CLASSIFY

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ROWS = 2000
_IMAGE_ROWS = 32  # each is decoded and processed
_LONGEST = 2**15
_NO_ERRORS = ("overlong", MARKED_BAD, REPEATED_HEADER)  # reasons for a drop that do not stop a run

_TEMPLATE = """\
# `orchestrator preview` shows what this trains on, `check` what it costs, and `run` trains it.
# Paths are relative to this file. `orchestrator schema` lists every key.
{task}model:
{model}

data:
{data}
  # system: You are a helpful assistant.  # for rows that have no system prompt
  # max_rows: 200  # for a quick first try

lora:
  # r: {lora.r}  # the adapter's rank: more can learn more, and makes a larger file
  alpha: {lora.alpha}

train:
  lr: {train.lr}  # or a number, such as 2e-4
  batch_size: {train.batch_size}  # rows in a step, whatever the hardware
  epochs: {train.epochs}  # until the held-out score stops improving; or a number

# To search for the best learning rate, length and rank, which takes two to three times as long:
# sweep: {{}}
"""


def write_initial_spec(
    data: str, model: str | None, target: Path | None, encoding: str | None = None
) -> tuple[Path, list[str]]:
    """Writes a new spec file. Returns its path, and the choices in it that the user should look at."""
    section = {"train": data, "encoding": encoding, "bad_rows": "skip"}
    spec = load_spec({"model": {"name": model or DEFAULT_MODEL}, "data": section})
    stem = re.split(r"[.@*?\[]", str(spec.data.train).rpartition("/")[2])[0].strip("-_ ")
    target = check_new_spec(target or f"{stem or 'job'}.yaml")
    settings = {
        "model.name": Setting(relative_to(target, str(spec.model.name)), "a Hub id, or a folder"),
        "data.train": Setting(relative_to(target, str(spec.data.train)), "a file, folder, glob or URI"),
    }
    if encoding:
        settings["data.encoding"] = Setting(spec.data.encoding, "of the files that are not Unicode")
    spec, sources, found = guess_mapping(spec, may_change_model=not model)
    settings |= found
    if not model and have_images(sources):
        settings["model.name"] = Setting(DEFAULT_VISION_MODEL, "the rows have images", is_new=True)
        spec = spec.with_params({"model.name": DEFAULT_VISION_MODEL})
    spec, sources, others = guess_other_columns(with_images(spec, sources)[0], sources)
    if spec.has_default_task and (labels := count_labels(sources)):
        why = f"the answers look like {labels:,} labels. For answers in free text, set it to {spec.task}"
        others["task"] = Setting(CLASSIFY.name, why, is_new=True)
        spec = spec.with_params({"task": CLASSIFY.name})
        sources = find_sources(spec.data, spec.dataset_type)
    fitted, rows = _fit(*with_images(spec, sources))
    settings = {
        key: setting for key, setting in (settings | others | fitted).items() if setting.value is not None
    }
    train = Train(batch_size=min(Train().batch_size, max(1, rows // 10)))
    sections = {name: _section(settings, name) for name in ("model", "data")}
    task = "" if spec.has_default_task else f"task: {spec.task}\n\n"
    write_new(target, _TEMPLATE.format(**sections, task=task, lora=Lora(), train=train))
    new = [f"{key} is {as_yaml(value)}: {why}." for key, (value, why, is_new) in settings.items() if is_new]
    return target, source_lines(sources) + new


def check_new_spec(name: str | os.PathLike[str]) -> Path:
    target = expanded(name)
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--output is {target}, but the spec has comments. Name a .yaml file.")
    if target.exists():
        raise InputError(f"{target} exists already. Name another file with --output.")
    return target


def write_new(target: Path, text: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        cause = f"{target} cannot be written ({error.strerror})"
        raise InputError(f"{cause}. Name another file with --output.") from None


def _fit(spec: Spec, sources: list[Source]) -> tuple[dict[str, Setting], int]:
    """Returns the settings that the first rows call for, and how many of them can be used."""
    settings = {}
    try:
        results = _encode_first_rows(spec, sources)
    except InputError as error:
        if not str(error).startswith("model.chat_template"):
            raise
        results = [Dropped("template", "")]
    # A model knows its own template, so a few rows that it cannot show are not worth another.
    if _are_most(results, "template"):
        settings["model.chat_template"] = Setting("chatml", "the model's own cannot show most rows", True)
        spec = spec.with_params({"model.chat_template": "chatml"})
        results = _encode_first_rows(spec, sources)
    if switch := _thinking_switch(spec, results):
        settings["model.chat_template_kwargs"] = Setting(switch, "the rows have reasoning", is_new=True)
        spec = spec.with_params({"model.chat_template_kwargs": switch})
        results = _encode_first_rows(spec, sources)
    if (columns := spec.data.columns) and columns.reasoning and _are_most(results, "unsupported"):
        others = {role: name for role, name in columns.named.items() if role != "reasoning"}
        ignored = [*spec.data.ignore_columns, columns.reasoning]
        why = f"{columns.reasoning} seems to hold reasoning, which the chat template cannot show"
        settings["data.columns"] = Setting(others or None, "a guess", is_new=True)
        settings["data.ignore_columns"] = Setting(ignored, why, is_new=True)
        spec = spec.with_params({"data.columns": others or None, "data.ignore_columns": ignored})
        results = _encode_first_rows(*resolve_sources(spec))
    drops = [result for result in results if isinstance(result, Dropped)]
    if not (kept := [result for result in results if isinstance(result, Kept)]):
        raise all_dropped_error("data.train", drops[0])
    if bad := [drop for drop in drops if drop.reason not in _NO_ERRORS]:
        share = f"{len(bad):,} of the first {len(results):,} rows"
        if len(bad) > len(kept):
            raise InputError(f"{share} cannot be used. The first is {bad[0].detail}. Correct the rows.")
        settings["data.bad_rows"] = Setting(
            "skip", f"some cannot be used ({share}), first {bad[0].detail}", True
        )

    longest = max(result.length for result in kept)
    limit = max(spec.data.max_length, 1 << (longest - 1).bit_length())
    if limit > spec.data.max_length:
        found = f"the longest of the first {len(kept):,} has {longest:,} tokens"
        settings["data.max_length"] = Setting(limit, f"longer rows are dropped, and counted; {found}")
    if has_several_prompts(kept) or len(results) == _ROWS:
        settings["data.eval_fraction"] = Setting(spec.data.eval_fraction, "held out, to score the adapter")
    else:
        comment = "there is only one prompt, so none can be held out"
        settings["data.eval_fraction"] = Setting(0, comment, is_new=True)
    rows = sum(1 for source in sources for _ in islice(source.records(), _ROWS)) if spec.vision else len(kept)
    return settings, rows


def _are_most(results: list[Kept | Dropped], reason: str) -> bool:
    drops = [result for result in results if isinstance(result, Dropped) and result.reason == reason]
    return len(drops) > sum(isinstance(result, Kept) for result in results)


def _thinking_switch(spec: Spec, results: list[Kept | Dropped]) -> dict[str, Any]:
    """The template's variable that turns thinking on, if rows were refused for their reasoning."""
    from workers.model.pretrained import load_tokenizer

    drops = [result for result in results if isinstance(result, Dropped)]
    if not any(drop.reason == "unsupported" and "reasoning" in drop.detail for drop in drops):
        return {}
    tokenizer = load_tokenizer(spec.model)
    return ReplyRenderer(ChatTemplate(tokenizer)).thinking_switch if tokenizer.chat_template else {}


def _encode_first_rows(spec: Spec, sources: list[Source]) -> list[Kept | Dropped]:
    from orchestrator.dataprep.inputs import open_inputs

    encoder = open_inputs(spec.with_params({"data.max_length": _LONGEST})).encoder
    records = islice(read_sources(spec.data, sources), _IMAGE_ROWS if spec.vision else _ROWS)
    return [result for _, result in encode_records(encoder, sources, records)]


def relative_to(target: Path, path: str) -> str:
    """Makes a path relative to the spec file, unless the two have no folder in common."""
    folder = Path(os.path.abspath(target)).parent  # noqa: PTH100 (links are not followed when it is read)
    if not Path(path).is_absolute() or Path(os.path.commonpath([folder, path])) == Path(folder.anchor):
        return path
    return os.path.relpath(path, folder)


def _section(settings: dict[str, Setting], section: str) -> str:
    return "\n".join(
        f"  {key.partition('.')[2]}: {as_yaml(value)}  # {' '.join(printable(comment).split())}"
        for key, (value, comment, _) in settings.items()
        if key.startswith(f"{section}.")
    )


def as_yaml(value: Any) -> str:
    """Writes a value, with quotes only where YAML needs them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_yaml(key)}: {as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"[\w./][\w./-]*", value) and yaml().load(value) == value:
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
