"""Rules that span several keys."""

import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.specs.errors import explain
from orchestrator.specs.keys import searchable, suggestion
from orchestrator.specs.rules.objective import Rules, metric_rules, objective_rules, task_rules
from orchestrator.specs.rules.vision import vision_rules
from orchestrator.specs.yaml_file import Document
from workers import limits
from workers.secrets import has_password
from workers.sections import HUB, TEMPLATES, Hub, Lora, Sweep, Train
from workers.sections.sweep import trial_count
from workers.spec import Spec, flatten
from workers.storage import is_remote

_IN_S3_TOO = ("output", "data.train", "data.eval", "model.adapter")
_NEVER_URIS = ("model.name", "model.tokenizer", "model.chat_template", "vision.encoder")
_RAYS_COPY = "/runtime_resources/working_dir_files/"
_VANISHES = "is in Ray's copy of the working folder, which vanishes with the job"


def check_uris(document: Document) -> None:
    """Before anything is read through one, or an error quotes it."""
    for key, value in flatten(document.tree).items():
        for text in _paths(value) if (key := key.removesuffix(".path")) in _IN_S3_TOO + _NEVER_URIS else []:
            if fault := _uri_fault(key, text):
                raise document.error(key, f"{key} {fault}.")


def _paths(value: Any) -> list[str]:
    if isinstance(value, list):
        return [path for one in value for path in _paths(one)]
    return _paths(value.get("path")) if isinstance(value, dict) else [value] * isinstance(value, str)


def _uri_fault(key: str, text: str) -> str | None:
    if "://" not in text:
        return None
    if key in _NEVER_URIS:
        return "is a URL. Download it, and name the copy"
    if key.startswith("data.") and text.startswith(HUB):
        return None
    if not is_remote(text):
        hub = f", or {HUB}owner/name" * key.startswith("data.")
        return f"is a URL of a kind that is not supported. Name a path, or s3://bucket/prefix{hub}"
    if re.match(r"s3://[^/]*[:@]", text):
        return "has keys in it, which would be saved with the run. Put them in the environment"
    if {"", ".", ".."} & set(text.split("/")[2:]):
        return "has a part that is empty, or only dots. Write it as s3://bucket/prefix"
    return None


def check_rules(spec: Spec, document: Document) -> None:
    tracking = spec.tracking
    rules: Rules = {
        "output": (
            _uri_fault("output", spec.output),  # it may have come from the environment
            _RAYS_COPY in spec.output
            and f"{_VANISHES}. Name s3://bucket/prefix, or a folder that every node mounts",
            Path(spec.output).is_file() and "is a file. Name a folder",
        ),
        **_model_rules(spec),
        **objective_rules(spec),
        **task_rules(spec),
        "sweep": (
            spec.sweep
            and not spec.data.evaluated
            and "needs held-out rows. Set data.eval or data.eval_fraction",
            trial_count(spec.sweep) > limits.TRIALS
            and f"has more than {limits.TRIALS:,} trials, which is the limit. Set sweep.trials to fewer",
        ),
        "tracking.uri": (
            has_password(tracking.uri or "")
            and "has a password, which would be saved with the run. Put the URI in MLFLOW_TRACKING_URI",
            re.match(r"sqlite:///[^/]", tracking.uri or "")
            and _RAYS_COPY in str(Path.cwd())
            and f"{_VANISHES}. Name a server, or an absolute path",
        ),
        "tracking.tags": [
            f'has the name "{tag}", which MLflow refuses. Use letters, digits, spaces and _ - . :'
            for tag in tracking.tags
            if not _is_tag_name(tag)
        ],
        "tracking.register": (
            re.search(r"[/:@]", tracking.register or "") and "has /, : or @, which MLflow refuses. Remove it",
        ),
        "tracking.alias": (
            tracking.alias and not tracking.register and "names a registered version. Set tracking.register",
            tracking.alias
            and not re.fullmatch(r"(?i)(?!latest$|v\d+$)[\w-]+", tracking.alias)
            and "is one that MLflow refuses. Use a word such as champion",
        ),
        "hub": (
            not spec.hub.repo
            and spec.hub != Hub()
            and "names no repository. Set hub.repo, or remove the rest",
        ),
    }
    groups = (
        rules,
        vision_rules(spec),
        metric_rules(spec),
        _data_rules(spec),
        _compute_rules(spec),
    )
    for group in groups:
        for key, complaint in _complaints(group):
            raise document.error(key, f"{key} {complaint}.")
    if spec.sweep:
        _check_space(spec, spec.sweep, document)


def _complaints(rules: Rules) -> list[tuple[str, object]]:
    return [(key, complaint) for key, complaints in rules.items() for complaint in complaints if complaint]


def _model_rules(spec: Spec) -> Rules:
    model, name, template = spec.model, spec.model.name, spec.model.chat_template
    adapter_files = ("adapter_config.json", "adapter/adapter_config.json")
    return {
        "model.init": (
            *(
                f"starts from random weights, so model.{key} has no place. Remove one"
                for key in ("adapter", "name", "revision", "quantization")
                if model.init and getattr(model, key)
            ),
            model.init
            and spec.task_definition.needs_trained_model
            and f"starts from random weights, which task: {spec.task} cannot refine. Set model.name instead",
            model.init
            and spec.lora
            and "starts from random weights, which must all be trained. Set lora: null",
            model.init
            and not model.tokenizer
            and "needs model.tokenizer. Name one, or train one with: orchestrator tokenizer DATA",
        ),
        "model.name": (
            not (name or model.init)
            and "is required. For example, name: HuggingFaceTB/SmolLM2-135M-Instruct",
            name
            and Path(name).is_absolute()
            and not Path(name).is_dir()
            and f"is {name}, which is not a folder. Name a model folder or a Hub id",
            name
            and any(Path(name, file).exists() for file in adapter_files)
            and "is an adapter. Name it in model.adapter instead",
        ),
        "model.revision": (
            model.revision and name and Path(name).is_dir() and "is for Hub models. Remove it",
        ),
        "model.chat_template": (
            template not in (None, "none", *TEMPLATES)
            and not Path(str(template)).is_file()
            and f"is {template}, which is not a file. Name a .jinja file, {', '.join(TEMPLATES)} or none",
        ),
    }


def _data_rules(spec: Spec) -> Rules:
    data, task = spec.data, spec.task
    entries = data.entries("train") + data.entries("eval")
    shares = [entry.share for entry in data.entries("train")]

    def shape_faults(key: str) -> list[str]:
        return [
            f"has an entry whose {'columns' if entry.columns else 'format'} {fault}"
            for entry in data.entries(key)
            if (fault := spec.dataset_type.mapping_fault(entry.columns, entry.format, task))
        ]

    return {
        "data.columns" if data.columns else "data.format": (
            spec.dataset_type.mapping_fault(data.columns, data.format, task),
            (data.columns or data.format)
            and all(entry.columns or entry.format for entry in entries)
            and "applies to no file, since each entry has its own. Remove it",
        ),
        "data.train": (
            *shape_faults("train"),
            len(shares) == 1 and shares[0] and "has one entry, which has nothing to share with. Remove share",
            None in shares
            and sum(filter(None, shares)) > 1 - 1e-9
            and "has shares that leave nothing for the entries without one. Lower them, or give each a share",
        ),
        "data.eval": (
            *shape_faults("eval"),
            any(entry.share for entry in data.entries("eval"))
            and "has a share, but all of its rows are scored. Remove it",
        ),
        "data.max_eval_rows": (
            data.max_eval_rows and not data.evaluated and "limits an evaluation that is off. Remove it",
        ),
    }


def _compute_rules(spec: Spec) -> Rules:
    """Not all ways to place workers and to save memory go together."""
    strategy, quantization = spec.compute.strategy, spec.model.quantization
    searched = spec.sweep.space.get("train.optimizer") if spec.sweep else None
    optimizers = [spec.train.optimizer, *(searched if isinstance(searched, list) else [])]
    eight_bit = next((name for name in optimizers if str(name).endswith("adamw_8bit")), None)
    lacking = not importlib.util.find_spec("bitsandbytes") and (
        "needs bitsandbytes. Run: pip install 'lora-orchestrator[bitsandbytes]'"
    )
    return {
        "compute.strategy": (
            strategy != "ddp" and sys.platform != "linux" and "needs DeepSpeed, on Linux. Set ddp",
        ),
        "compute.device": (
            spec.compute.device == "cpu"
            and (spec.compute.accelerator or spec.compute.gpus_per_worker < 1)
            and "is cpu, so compute.accelerator and compute.gpus_per_worker mean nothing. Remove them",
        ),
        "compute.gpus_per_worker": (
            spec.compute.gpus_per_worker < 1
            and spec.compute.workers > 1
            and "is a fraction, but a trial's workers cannot share a GPU. Set it, or compute.workers, to 1",
        ),
        "compute.offload": (
            spec.compute.offload
            and strategy == "ddp"
            and "is done by DeepSpeed. Set compute.strategy to zero2 or zero3",
        ),
        "model.quantization": (
            quantization and not spec.lora and "rounds the weights that lora: null would train. Remove one",
            quantization
            and strategy == "zero3"
            and "packs weights that zero3 then cannot partition. Set compute.strategy to ddp or zero2",
            quantization and lacking,
        ),
        "train.optimizer" if eight_bit == spec.train.optimizer else "sweep.space.train.optimizer": (
            eight_bit
            and strategy != "ddp"
            and f"has {eight_bit}, whose state {strategy} cannot partition. Use adamw, or ddp",
            eight_bit and lacking,
        ),
    }


def _is_tag_name(name: str) -> bool:
    """MLflow also takes slashes, where they make a plain relative path."""
    parts = name.split("/")
    plain = all(re.fullmatch(r"[\w.\- :]+", part) and part not in (".", "..") for part in parts)
    return plain and len(name) <= 250 and not name.startswith("..")


def _check_space(spec: Spec, sweep: Sweep, document: Document) -> None:
    for key, domain in sweep.space.items():
        place = f"sweep.space.{key}"
        if key not in searchable():
            raise document.error(
                place, f"sweep.space: {key} cannot be searched. {suggestion(key, searchable())}"
            )
        if complaint := _without_effect(spec, sweep, key):
            raise document.error(place, f"sweep.space: {key} cannot be searched {complaint}. Remove one.")
        for value in domain if isinstance(domain, list) else (domain.low, domain.high):
            try:
                varied = spec.with_params({key: value})
            except ValidationError as error:
                whole = isinstance(value, float) and not isinstance(domain, list) and value.is_integer()
                hint = " For whole numbers, use a list or {int: [low, high]}." if whole else ""
                problem = explain(error)[1].partition(". ")[0]
                raise document.error(
                    place, f"sweep.space: {problem}.{hint or ' Change that value.'}"
                ) from None
            for at, fault in _complaints(objective_rules(varied)):
                raise document.error(place, f"sweep.space: {at} {fault}.")


def _without_effect(spec: Spec, sweep: Sweep, key: str) -> str | None:
    section = key.partition(".")[0]
    mutually_exclusive = [
        f"{section}.{name}" for name in (Lora if section == "lora" else Train).mutually_exclusive
    ]
    if section == "lora" and spec.lora is None:
        return "with lora: null"
    if section == "lora" and spec.model.adapter and key != "lora.dropout":
        return "with model.adapter, which fixes it"
    if (
        key.startswith("objective.self_critical.")
        and "self_critical" in spec.task_definition.keys.model_fields
        and not spec.objective.self_critical
    ):
        return "while objective.self_critical is off"
    if key == mutually_exclusive[1] and mutually_exclusive[0] in sweep.space:
        return f"with {mutually_exclusive[0]}"
    if key == "train.epochs" and (spec.train.max_steps or "train.max_steps" in sweep.space):
        return "with train.max_steps, which decides the length"
    return None
