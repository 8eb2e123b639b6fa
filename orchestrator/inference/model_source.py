"""What RUN names: a run's winner, one of its trials, or an adapter or a model that has no run."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from orchestrator.filenames import CARD, IDENTITY, RESULT, SETTINGS, SETTINGS_FORMAT
from orchestrator.run_folder.folder import find_run, folder_at, open_result, read_identity, read_spec
from orchestrator.run_folder.result import RunResult, Trial
from orchestrator.specs import default_output, load_spec
from orchestrator.specs.adapter import why_unusable
from workers.errors import InputError, first_line
from workers.generation.prompt_defaults import PromptDefaults, reading_defaults
from workers.model.special_tokens import get_trained_tokens
from workers.sections import REPOSITORY, TEMPLATES, Compute, Model, Vision
from workers.sections.base import Count, Natural
from workers.sections.evaluation import Generation
from workers.sections.vision import PROCESSOR_FILE
from workers.spec import Spec
from workers.storage import Folder, folder_digest, is_folder
from workers.tasks import DEFAULT_TASK
from workers.tasks.classify import CLASSIFY

RunLike = RunResult | str | os.PathLike[str]
Overrides = Mapping[str, Any]

ADAPTER_CONFIG = "adapter_config.json"
_READING_KEYS = ("encoding", "columns", "ignore_columns", "format", "system")
_DATA_KEYS = (*_READING_KEYS, "train_on", "max_length", "overlong", "bad_rows", "special_tokens")
_SCORING_KEYS = ("eval.metrics", "eval.generation", "objective.rewards")
_COMPUTE_KEYS = ("device", "packing", "micro_batch_tokens", "activation_checkpointing")
_RUNTIME_KEYS = (
    "model.dtype",
    "model.quantization",
    "model.quantize_experts",
    *(f"compute.{key}" for key in _COMPUTE_KEYS),
)
_OVERRIDABLE = ("task", *(f"data.{key}" for key in _DATA_KEYS), *_SCORING_KEYS, *_RUNTIME_KEYS)


class SavedSettings(PromptDefaults):
    """The keys of generation.json that are read back. The files may be anyone's, so none is about trust."""

    format: int = SETTINGS_FORMAT
    chat: bool = True
    stop_ids: tuple[Natural, ...] = ()  # an earlier release may have trained another token than today's
    max_new_tokens: Count = Generation().max_new_tokens
    quantization: Literal["nf4", "int8"] | None = None
    quantize_experts: bool = False  # as it was for files that lack the key
    images: bool = False


@dataclass(frozen=True)
class SourceRun:
    run: RunResult
    trial: Trial
    spec: Spec  # the trial's, with its Hub commits pinned


@dataclass(frozen=True)
class ModelSource:
    name: str
    model: Model  # that loads these weights
    vision: Vision | None
    saved: SavedSettings
    origin: SourceRun | None

    @property
    def weights(self) -> str:
        """A folder on this machine, or a whole model's Hub id."""
        return str(self.model.adapter or self.model.name)

    @property
    def stored_weights(self) -> str:
        """Where they are kept. For a run in an object store, `weights` is only a copy."""
        return str(self.origin.trial.path) if self.origin else self.weights

    @property
    def is_adapter(self) -> bool:
        return self.model.adapter is not None

    @property
    def base_model(self) -> Model:
        """The model that was fine-tuned, as far as that is known."""
        return self.origin.spec.model if self.origin else self.model

    @property
    def has_held_out_rows(self) -> bool:
        return bool(self.origin and self.origin.run.data.eval_rows)

    @property
    def refuses_markers(self) -> bool:
        """Whether its run took a turn marker in a row's text for a fault, as it then is in a prompt."""
        return bool(self.origin and self.origin.spec.data.special_tokens == "bad_row")

    def eval_spec(
        self, data: Any, overrides: Overrides, with_metrics: bool = True, with_answers: bool = False
    ) -> Spec:
        """The job that evaluates these weights on `data`, reading and scoring rows as their run did."""
        for key in overrides:
            if not any(f"{key}.".startswith(f"{known}.") for known in _OVERRIDABLE):
                raise InputError(f"{key} cannot be set here. Use one of: {', '.join(_OVERRIDABLE)}.")
            if key.startswith("data.") and data is None:
                raise InputError(f"{key} says how to read a file. Name one with --data, or remove it.")
        task = (
            self.origin.spec.task if self.origin else (CLASSIFY if self.saved.labels else DEFAULT_TASK).name
        )
        if overrides.get("task", task) != task and (data is None or overrides["task"] != DEFAULT_TASK.name):
            raise InputError(f"task can only be set to {DEFAULT_TASK.name} here, to score rows from --data.")
        tree: dict[str, Any] = {
            "name": "eval",
            "task": task,
            "output": tempfile.gettempdir(),  # which evaluation never writes to
            "model": self.model.model_dump(),
            "vision": {} if self.vision else None,
            "lora": None if self.origin and not self.is_adapter else {},
            "data": {"system": self.saved.system},
            "eval": {"generation": {"max_new_tokens": self.saved.max_new_tokens}},
        }
        if self.origin:
            tree |= _trained_sections(self.origin.spec, overrides, with_metrics)
            if data is not None:
                tree["data"]["system"] = self.saved.system
        # Held-out rows and rows in memory are in no file, and are passed beside the spec.
        tree["data"]["train"] = data if isinstance(data, str | os.PathLike) else "data.jsonl"
        spec = load_spec(tree, overrides)
        if not (spec.metrics or with_answers) and any(key.startswith("eval.generation") for key in overrides):
            raise InputError("eval.generation is for task metrics. Set eval.metrics, or remove it.")
        return spec

    def base_spec(self, overrides: Overrides) -> Spec | None:
        """The job whose step 0 is the base model, with no trained adapter, or None if that is not known."""
        if self.origin and not self.origin.spec.model.adapter:
            return self._as_begun(self.origin, overrides)
        if not self.is_adapter:
            return None
        added = get_trained_tokens(_read_json(Path(self.weights, "tokenizer_config.json")))
        changes: dict[str, Any] = {"model.adapter": None, "lora": {}, "model.special_tokens": added}
        if self.origin:
            return self._as_begun(self.origin, overrides).with_params(
                changes | {"model.tokenizer": self.weights}
            )
        return self.eval_spec(None, {}).with_params(_runtime_changes(overrides) | changes)

    def start_spec(self, overrides: Overrides) -> Spec | None:
        """The job whose step 0 is the adapter that the run began from, if that is still as it was."""
        if not (self.origin and (adapter := self.origin.spec.model.adapter)):
            return None
        if not Folder(adapter).has(ADAPTER_CONFIG):
            return None
        identity = read_identity(Folder(self.origin.run.path))
        with Folder(adapter).fetched() as local:  # an earlier sweep that is extended may get another winner
            if identity and identity.contents.get("model.adapter") != folder_digest(local):
                return None
        return self._as_begun(self.origin, overrides)

    def _as_begun(self, origin: SourceRun, overrides: Overrides) -> Spec:
        spec, changes = origin.spec.model_copy(update={"compute": Compute()}), _runtime_changes(overrides)
        if spec.model.init:  # its tokenizer may be gone
            changes["model.tokenizer"] = self.weights
        if spec.model.chat_template not in (None, "none", *TEMPLATES):  # and so may the user's file
            changes["model.chat_template"] = f"{self.weights}/chat_template.jinja"
        return spec.with_params(changes)


def _runtime_changes(overrides: Overrides) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if key in _RUNTIME_KEYS}


def _trained_sections(trained: Spec, overrides: Overrides, with_metrics: bool) -> dict[str, Any]:
    """The parts of a run's spec that say how rows are read and scored."""
    tree = trained.model_dump(include={"task", "objective", "eval", "train"})
    tree["data"] = trained.data.model_dump(include=set(_DATA_KEYS))
    changes_task = overrides.get("task", trained.task) != trained.task
    if changes_task or any(key.startswith(("data.columns", "data.format")) for key in overrides):
        tree["data"] |= {"columns": None, "format": None}
    if overrides.get("task") == DEFAULT_TASK.name:
        tree["objective"] = {}
    if not with_metrics:  # so that the user's functions need not be there
        tree |= {"eval": {}, "objective": {}}
        if trained.dataset_type.is_prompt_only:  # such a task is not valid without its rewards
            tree["task"] = DEFAULT_TASK.name
    return tree


@contextmanager
def open_source(run: RunLike, trust_remote_code: bool = False) -> Iterator[ModelSource]:
    """Finds the weights. Those in an object store are copied here for the length of the block."""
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
        yield _from_folder(given, *_download(given), trust_remote_code)
        return
    else:
        origin = _origin(open_result(given))
    with (Folder(str(origin.trial.path)) if origin else folder).fetched() as local:
        if origin:
            yield _from_run(origin, str(local), trust_remote_code)
        else:
            yield _from_folder(folder.name, str(local), local / SETTINGS, trust_remote_code)


def _has_weights(folder: Folder) -> bool:
    return folder.has(ADAPTER_CONFIG) or folder.has("config.json")


def _is_hub_id(given: str) -> bool:
    """Tells owner/name from a run, and from a mistyped path, whose first part is a folder here."""
    if not REPOSITORY.fullmatch(given):
        return False
    with suppress(InputError):
        find_run(given)
        return False
    first = given.partition("/")[0]
    return not (Path(first).exists() or first == Folder(default_output()).name)


def _origin(run: RunResult, trial: Trial | None = None) -> SourceRun:
    """Reads the spec that a trial ran with. The default is the winner."""
    trial = trial or run.best
    if trial is None or trial.path is None:
        raise InputError(f"{run.path} has no trained weights yet. Run it to the end first.")
    folder = Folder(run.path)
    identity, spec = read_identity(folder), read_spec(folder)
    return SourceRun(run, trial, (identity.pinned(spec) if identity else spec).with_params(trial.params))


def _origin_of(weights: Folder) -> SourceRun | None:
    """Finds the run and trial behind `<run>/adapter` or `<run>/trials/<id>/adapter`."""
    for folder in (weights.parent, weights.parent.parent.parent):
        if weights.name in ("adapter", "model") and folder.has(IDENTITY) and folder.has(RESULT):
            run = open_result(folder.path)
            trial = next((trial for trial in run.trials if trial.path == weights.path), None)
            return _origin(run, trial) if trial or folder == weights.parent else None
    return None


def _from_run(origin: SourceRun, weights: str, trusted: bool) -> ModelSource:
    if not _has_weights(Folder(weights)):
        raise InputError(f"{origin.trial.path} has lost its weights. Put them back, or train again.")
    stored = Folder(origin.run.path).read_json(SETTINGS, SETTINGS_FORMAT)
    saved = SavedSettings.model_validate(stored | reading_defaults(origin.spec.data))
    trained = origin.spec.model
    trusted = trusted or trained.trust_remote_code
    model = {"name": weights, "dtype": trained.dtype, "trust_remote_code": trusted}
    if origin.spec.lora:
        model |= trained.model_dump(include={"name", "revision", "quantization", "quantize_experts"}) | {
            "adapter": weights
        }
    return _source(origin.run.name, model, saved, origin)


def _from_folder(name: str, weights: str, settings_file: Path | None, trusted: bool) -> ModelSource:
    settings = _read_json(settings_file) if settings_file else {}
    if isinstance(version := settings.get("format"), int) and version > SETTINGS_FORMAT:
        raise InputError(f"{settings_file} is from a later release. Upgrade lora-orchestrator.")
    try:
        saved = SavedSettings.model_validate(settings | {"format": SETTINGS_FORMAT})
    except ValidationError as error:
        raise InputError(f"{settings_file} has a wrong {error.errors()[0]['loc'][0]}. Correct it.") from None
    model = {"name": weights, "quantization": saved.quantization, "trust_remote_code": trusted}
    model["quantize_experts"] = saved.quantize_experts or not saved.quantization
    if (file := Path(weights, ADAPTER_CONFIG)).is_file():
        config = _read_json(file)
        if reason := why_unusable(config):
            raise InputError(f"{weights} {reason}.")
        base, revision = config.get("base_model_name_or_path"), config.get("revision")
        if not (base and isinstance(base, str)) or "://" in base:
            raise InputError(f"{file} names no base model. Set base_model_name_or_path to a path or Hub id.")
        model |= {"name": base, "revision": str(revision) if revision else None, "adapter": weights}
    return _source(name, model, saved, None)


def _source(name: str, keys: dict[str, Any], saved: SavedSettings, origin: SourceRun | None) -> ModelSource:
    model = Model(**keys)
    if (path := Path(str(model.name))).is_absolute() and not path.is_dir():
        raise InputError(f"model.name is {path}, which is not a folder. Put the base model back there.")
    # A merge has its base's processor, so that file tells only of weights that come with no settings.
    weights = Path(model.adapter or path)
    is_foreign = not (origin or (weights / SETTINGS).is_file())
    has_vision = saved.images or (is_foreign and (weights / PROCESSOR_FILE).is_file())
    return ModelSource(name, model, Vision() if has_vision else None, saved, origin)


def _download(repo: str) -> tuple[str, Path | None]:
    """Fetches an adapter and its generation.json. A whole model's weights wait until they are loaded."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    def fetch(name: str) -> Path | None:
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(repo, name))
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


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{file} cannot be read ({first_line(error)}). Save it again.") from None
