"""`init`: a commented spec, fitted to the first rows of the data."""

import json
import os
import re
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.dataprep.image_detection import have_images, takes_images, with_images
from orchestrator.dataprep.rows import encode_records, read_sources
from orchestrator.reporting.console import source_lines
from orchestrator.run_folder.folder import expanded
from orchestrator.specs import load_spec
from orchestrator.specs.yaml_file import yaml
from orchestrator.text import printable
from workers.data.formats.column_names import has_pairs
from workers.data.formats.columns import UnknownColumns
from workers.data.sources import Source, find_sources
from workers.data.tokenize.encode import Dropped, Kept, all_dropped_error
from workers.errors import InputError
from workers.sections import Lora, Train
from workers.spec import Spec
from workers.tasks.dpo import DPO

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ROWS = 2000
_IMAGE_ROWS = 32  # each is decoded and processed
_LONGEST = 2**15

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


class _Setting(NamedTuple):
    value: Any
    comment: str
    is_new: bool = False  # so it is also printed


def write_initial_spec(data: str, model: str | None, target: Path | None) -> tuple[Path, list[str]]:
    """Writes a new spec file. Returns its path, and the choices in it that the user should look at."""
    spec = load_spec({"model": {"name": model or DEFAULT_MODEL}, "data": {"train": data, "bad_rows": "skip"}})
    stem = re.split(r"[.@*?\[]", str(spec.data.train).rpartition("/")[2])[0].strip("-_ ")
    target = expanded(target or f"{stem or 'job'}.yaml")
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--output is {target}, but the spec has comments. Name a .yaml file.")
    if target.exists():
        raise InputError(f"{target} exists already. Name another file with --output.")
    settings = {
        "model.name": _Setting(_relative_to(target, str(spec.model.name)), "a Hub id, or a folder"),
        "data.train": _Setting(_relative_to(target, str(spec.data.train)), "a file, folder, glob or URI"),
    }
    spec, sources, found = _detect(spec, may_change_model=not model)
    settings |= found
    if not model and have_images(sources):
        settings["model.name"] = _Setting(DEFAULT_VISION_MODEL, "the rows have images", is_new=True)
        spec = spec.with_params({"model.name": DEFAULT_VISION_MODEL})
    spec, sources = with_images(spec, sources)
    fitted, rows = _fit(spec, sources)
    settings |= fitted
    train = Train(batch_size=min(Train().batch_size, max(1, rows // 10)))
    sections = {name: _section(settings, name) for name in ("model", "data")}
    task = "" if spec.has_default_task else f"task: {spec.task}\n\n"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(_TEMPLATE.format(**sections, task=task, lora=Lora(), train=train))
    except OSError as error:
        cause = f"{target} cannot be written ({error.strerror})"
        raise InputError(f"{cause}. Name another file with --output.") from None
    new = [f"{key} is {_as_yaml(value)}: {why}." for key, (value, why, is_new) in settings.items() if is_new]
    return target, source_lines(sources) + new


def _detect(spec: Spec, may_change_model: bool) -> tuple[Spec, list[Source], dict[str, _Setting]]:
    """Opens the data, with the task or the columns that its names call for if the defaults do not fit."""
    try:
        return spec, find_sources(spec.data, spec.dataset_type), {}
    except UnknownColumns as unknown:
        if not spec.dataset_type.takes_pairs and has_pairs(unknown.names):
            spec, sources, found = _detect(load_spec(spec, {"task": DPO.name}), may_change_model)
            task = _Setting(DPO.name, "the rows are pairs of a better and a worse answer", is_new=True)
            return spec, sources, {"task": task} | found
        columns = unknown.guess
        if unknown.vision_guess and (may_change_model or takes_images(spec)):
            columns = unknown.vision_guess
        guess = _Setting(columns, f"a guess, from the columns {', '.join(unknown.names)}", is_new=True)
        spec = spec.with_params({"data.columns": columns})
        return spec, find_sources(spec.data, spec.dataset_type), {"data.columns": guess}


def _fit(spec: Spec, sources: list[Source]) -> tuple[dict[str, _Setting], int]:
    """Returns the settings that the first rows call for, and how many of them can be used."""
    settings = {}
    try:
        results = _encode_first_rows(spec, sources)
    except InputError as error:
        if not str(error).startswith("model.chat_template"):
            raise
        results = [Dropped("template", "")]
    if any(isinstance(result, Dropped) and result.reason == "template" for result in results):
        settings["model.chat_template"] = _Setting("chatml", "the model's own cannot show these rows", True)
        results = _encode_first_rows(spec.with_params({"model.chat_template": "chatml"}), sources)
    drops = [result for result in results if isinstance(result, Dropped)]
    if not (kept := [result for result in results if isinstance(result, Kept)]):
        raise all_dropped_error("data.train", drops[0])

    longest = max(result.length for result in kept)
    limit = max(spec.data.max_length, 1 << (longest - 1).bit_length())
    found = f"the longest of the first {len(kept):,} has {longest:,} tokens"
    settings["data.max_length"] = _Setting(limit, f"longer rows are dropped, and counted; {found}")
    if len({result.group for result in kept}) > 1 or len(results) == _ROWS:
        settings["data.eval_fraction"] = _Setting(spec.data.eval_fraction, "held out, to score the adapter")
    else:
        comment = "there is only one prompt, so none can be held out"
        settings["data.eval_fraction"] = _Setting(0, comment, is_new=True)
    if bad := [drop for drop in drops if drop.reason != "overlong"]:
        settings["data.bad_rows"] = _Setting("skip", f"some cannot be used, first {bad[0].detail}", True)
    rows = sum(1 for source in sources for _ in islice(source.records(), _ROWS)) if spec.vision else len(kept)
    return settings, rows


def _encode_first_rows(spec: Spec, sources: list[Source]) -> list[Kept | Dropped]:
    from orchestrator.dataprep.inputs import open_inputs

    encoder = open_inputs(spec.with_params({"data.max_length": _LONGEST})).encoder
    records = islice(read_sources(spec.data, sources), _IMAGE_ROWS if spec.vision else _ROWS)
    return [result for _, result in encode_records(encoder, sources, records)]


def _relative_to(target: Path, path: str) -> str:
    """Makes a path relative to the spec file, unless the two have no folder in common."""
    folder = target.resolve().parent
    if not Path(path).is_absolute() or Path(os.path.commonpath([folder, path])) == Path(folder.anchor):
        return path
    return os.path.relpath(path, folder)


def _section(settings: dict[str, _Setting], section: str) -> str:
    return "\n".join(
        f"  {key.partition('.')[2]}: {_as_yaml(value)}  # {' '.join(printable(comment).split())}"
        for key, (value, comment, _) in settings.items()
        if key.startswith(f"{section}.")
    )


def _as_yaml(value: Any) -> str:
    """Writes a value, with quotes only where YAML needs them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and re.fullmatch(r"[\w./][\w./-]*", value) and yaml().load(value) == value:
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
