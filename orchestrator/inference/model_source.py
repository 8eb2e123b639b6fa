"""What RUN names: a run's winner, one of its trials, or an adapter or a model that stands alone."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.filenames import CARD, IDENTITY, RESULT, SETTINGS, SETTINGS_FORMAT
from orchestrator.run_folder.folder import find_run, folder_at, open_result, read_identity, read_spec
from orchestrator.run_folder.result import RunResult, Trial
from orchestrator.specs import default_output, load_spec
from workers.errors import InputError, first_line
from workers.sections import REPOSITORY, TEMPLATES, Lora
from workers.sections.vision import PROCESSOR_FILE
from workers.spec import Spec
from workers.storage import Folder, is_folder
from workers.tasks import TASKS

RunLike = RunResult | str | os.PathLike[str]

ADAPTER_CONFIG = "adapter_config.json"
_READING = ("columns", "format", "system", "train_on", "max_length", "overlong", "bad_rows")
_COMPUTING = (
    "model.dtype",
    "model.quantization",
    "compute.device",
    "compute.packing",
    "compute.micro_batch_tokens",
    "compute.activation_checkpointing",
)
_OVERRIDABLE = (
    "task",
    *(f"data.{key}" for key in _READING),
    "eval.metrics",
    "eval.generation",
    "objective.rewards",
    *_COMPUTING,
)
_NO_DATA = "rows.jsonl"  # a spec must name some


@dataclass(frozen=True)
class SourceRun:
    run: RunResult
    trial: Trial
    spec: Spec  # the trial's, with model.revision pinned


@dataclass(frozen=True)
class ModelSource:
    name: str
    weights: str  # a folder on this machine, or a whole model's Hub id
    spec: Spec  # of a job that would start from these weights
    is_plain_text: bool
    origin: SourceRun | None

    @property
    def is_adapter(self) -> bool:
        return self.spec.model.adapter is not None

    @property
    def has_held_out_rows(self) -> bool:
        return bool(self.origin and self.origin.run.data.eval_rows)

    def for_scoring(
        self, data: Any, overrides: Mapping[str, Any], needs_rows: bool = True, judged: bool = True
    ) -> Spec:
        """With the run's way to read rows and to score them."""
        for key in overrides:
            if not any(f"{key}.".startswith(f"{known}.") for known in _OVERRIDABLE):
                raise InputError(f"{key} cannot be set here. Use one of: {', '.join(_OVERRIDABLE)}.")
            if key.startswith("data.") and data is None:
                raise InputError(f"{key} says how to read a file. Name one with --data, or remove it.")
        task = self.origin.spec.task if self.origin else "sft"
        if overrides.get("task", task) != task and (data is None or overrides["task"] != "sft"):
            raise InputError(
                "task can only be set to sft here, to score the ordinary rows that --data names."
            )
        if needs_rows and data is None and not self.has_held_out_rows:
            raise InputError(f"{self.name} has no held-out rows. Name a file with --data.")
        tree = self.spec.model_dump()
        if self.origin:
            trained = self.origin.spec
            tree["data"] |= trained.data.model_dump(include=set(_READING))
            if overrides.get("task", task) != task or any(
                key.startswith(("data.columns", "data.format")) for key in overrides
            ):
                tree["data"] |= {"columns": None, "format": None}
            tree["eval"], tree["train"] = trained.eval.model_dump(), trained.train.model_dump()
            if "task" not in overrides or overrides["task"] != "sft":
                tree["task"], tree["objective"] = task, trained.objective.model_dump()
            if not judged:  # so the user's functions need not be there
                tree |= {
                    "eval": {},
                    "objective": {},
                    "task": "sft" if TASKS[task].dataset_type.is_prompt_only else tree["task"],
                }
        if isinstance(data, str | os.PathLike):
            tree["data"]["train"] = data
        spec = load_spec(tree, overrides)
        if not spec.metrics and any(key.startswith("eval.generation") for key in overrides):
            raise InputError("eval.generation is for task metrics. Set eval.metrics, or remove it.")
        return spec

    def seeing(self) -> "ModelSource":
        """As it must be loaded to take images, whatever it was trained on."""
        return self if self.spec.vision else replace(self, spec=self.spec.with_params({"vision": {}}))

    def base(self, overrides: Mapping[str, Any]) -> Spec | None:
        """Of the model as it was before training, if that is known."""
        if self.origin:
            spec = self.origin.spec.model_copy(update={"compute": self.spec.compute})
            template = spec.model.chat_template
            if spec.model.init:  # its tokenizer, too, may be gone
                spec = spec.with_params({"model.tokenizer": self.weights})
            if template not in (None, "none", *TEMPLATES):  # the user's file may be gone
                spec = spec.with_params({"model.chat_template": f"{self.weights}/chat_template.jinja"})
        elif self.is_adapter:
            added = _json(Path(self.weights, "tokenizer_config.json")).get("trained_tokens", [])
            spec = self.spec.model_copy(update={"lora": Lora(r=1)})
            spec = spec.with_params({"model.adapter": None, "model.special_tokens": added})
        else:
            return None
        return spec.with_params({key: value for key, value in overrides.items() if key in _COMPUTING})


@contextmanager
def opened(run: RunLike, trust_remote_code: bool = False) -> Iterator[ModelSource]:
    """Weights in an object store are copied here for the length of the block."""
    given = run.path if isinstance(run, RunResult) else os.fspath(run)
    if not given.strip():
        raise InputError("RUN is empty. Name a run, an adapter or model folder, or a Hub id.")
    folder = folder_at(given)
    try:
        is_weights = is_folder(folder.path) and not folder.has(RESULT) and _has_weights(folder)
    except OSError as error:
        raise InputError(f"RUN cannot be read ({first_line(error)}). Check the path.") from None
    if is_weights:
        origin = _origin_of(folder)
    elif _is_hub_id(given):
        yield _standing_alone(given, *_from_hub(given), trust_remote_code)
        return
    else:
        origin = _winner(open_result(given))
    with (Folder(str(origin.trial.path)) if origin else folder).fetched() as local:
        if origin:
            yield _of_run(origin, local, trust_remote_code)
        else:
            yield _standing_alone(folder.name, str(local), local / SETTINGS, trust_remote_code)


def _has_weights(folder: Folder) -> bool:
    return folder.has(ADAPTER_CONFIG) or folder.has("config.json")


def _is_hub_id(given: str) -> bool:
    """Not so for a mistyped path, whose first part is a folder here."""
    if not REPOSITORY.fullmatch(given):
        return False
    with suppress(InputError):
        find_run(given)
        return False
    first = given.partition("/")[0]
    return not (Path(first).exists() or first == Folder(default_output()).name)


def _winner(run: RunResult) -> SourceRun:
    if run.best is None or run.best.path is None:
        raise InputError(f"{run.path} has no trained weights yet. Run it to the end first.")
    return _origin(run, run.best)


def _origin(run: RunResult, trial: Trial) -> SourceRun:
    folder = Folder(run.path)
    identity = read_identity(folder)
    pinned = {"model.revision": identity and identity.commit}
    return SourceRun(run, trial, read_spec(folder).with_params(trial.params | pinned))


def _origin_of(weights: Folder) -> SourceRun | None:
    """For `<run>/adapter` and `<run>/trials/<id>/adapter`."""
    for folder in (weights.parent, weights.parent.parent.parent):
        if weights.name in ("adapter", "model") and folder.has(IDENTITY) and folder.has(RESULT):
            run = open_result(folder.path)
            if trial := next((one for one in run.trials if one.path == weights.path), None):
                return _origin(run, trial)
            return _winner(run) if folder == weights.parent else None
    return None


def _of_run(origin: SourceRun, weights: Path, trusted: bool) -> ModelSource:
    if not _has_weights(Folder(str(weights))):
        raise InputError(f"{origin.trial.path} has lost its weights. Put them back, or train again.")
    trained, settings = origin.spec, Folder(origin.run.path).read_json(SETTINGS, SETTINGS_FORMAT)
    model = trained.model.model_dump(include={"name", "revision", "dtype", "quantization"})
    model = model | {"adapter": weights} if trained.lora else {"name": weights, "dtype": model["dtype"]}
    model["trust_remote_code"] = trusted or trained.model.trust_remote_code
    spec = _spec(model, settings, {} if trained.lora else None)
    return ModelSource(origin.run.name, str(weights), spec, not settings["chat"], origin)


def _standing_alone(name: str, weights: str, settings_file: Path | None, trusted: bool) -> ModelSource:
    """Its files may be anyone's, so they have no say in whether code is trusted."""
    settings = _json(settings_file) if settings_file else {}
    if isinstance(found := settings.get("format"), int) and found > SETTINGS_FORMAT:
        raise InputError(f"{settings_file} is from a later release. Upgrade lora-orchestrator.")
    model = {"adapter" if Path(weights, ADAPTER_CONFIG).is_file() else "name": weights}
    if Path(weights, PROCESSOR_FILE).is_file():
        settings["images"] = True
    spec = _spec(
        model | {"quantization": settings.get("quantization"), "trust_remote_code": trusted}, settings, {}
    )
    return ModelSource(name, weights, spec, settings.get("chat") is False, None)


def _spec(model: Mapping[str, Any], settings: dict[str, Any], lora: dict[str, Any] | None) -> Spec:
    limit = {"max_new_tokens": settings["max_new_tokens"]} if "max_new_tokens" in settings else {}
    data = {"train": _NO_DATA, "system": settings.get("system")}
    sections = {"model": model, "data": data, "lora": lora, "eval": {"generation": limit}}
    return load_spec(
        {"name": "model", "output": "/", "vision": {} if settings.get("images") else None} | sections
    )


def _from_hub(repo: str) -> tuple[str, Path | None]:
    """An adapter is fetched now, and a whole model when it is loaded."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repo, name))
        except errors.EntryNotFoundError:
            return None

    try:
        if config := fetch(ADAPTER_CONFIG):
            wanted = ["*.json", "*.jinja", "*.model", "*.txt", CARD, "adapter_model.safetensors"]
            folder = snapshot_download(repo, revision=config.parent.name, allow_patterns=wanted)
            return str(folder), Path(folder, SETTINGS)
        if fetch("config.json"):
            return repo, fetch(SETTINGS)
        cause = "no model or adapter was found there"
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        cause = first_line(error)
    raise InputError(
        f"{repo} is no run or folder here, and cannot be loaded from the Hub ({cause}). "
        "Check the name and the network; a private model needs HF_TOKEN."
    )


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{file} cannot be read ({first_line(error)}). Save it again.") from None
