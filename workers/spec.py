"""A whole spec: its sections, the defaults that depend on other keys, and dotted keys into it."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from workers.data.formats.dataset_type import DatasetType
from workers.sections.base import Section, Text
from workers.sections.data import Data
from workers.sections.eval_sets import loss_name
from workers.sections.evaluation import LOSS, REWARD, Eval, Metric, Sampling
from workers.sections.hooks import Hooks
from workers.sections.sweep import Params, Sweep
from workers.sections.training import Compute, Hub, Lora, Model, Tracking, Train
from workers.sections.vision import Mode, Modes, Vision
from workers.tasks import DEFAULT_TASK, TASKS, ObjectiveConfig, TaskDefinition

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[tuple(TASKS)]

PRETRAINED_KEYS = ("model.name", "model.tokenizer", "vision.encoder")  # each is a folder or a Hub id
MODEL_FILE_KEYS = ("model.name", "model.adapter", "model.tokenizer", "model.chat_template", "vision.encoder")
PATH_KEYS = ("output", "data.train", "data.eval", *MODEL_FILE_KEYS)
MUTUALLY_EXCLUSIVE = {"lora": Lora.mutually_exclusive, "train": Train.mutually_exclusive}


def _folder_name(name: str) -> str:
    if name.startswith(".") or "/" in name or "\\" in name or not name.isprintable() or len(name) > 100:
        raise ValueError("names a folder, so give it up to 100 characters, no slash and no leading dot")
    return name


@dataclass(frozen=True)
class Goal:
    """The score that ranks evaluations, and whether to minimise or maximise it."""

    metric: str = LOSS
    mode: str = "min"

    @property
    def sign(self) -> int:
        return 1 if self.mode == "min" else -1

    def cost(self, scores: Mapping[str, Any]) -> tuple[float, float]:
        """A sort key, best first. Metrics often tie, and then the task's tie-breaker or the loss decides."""
        second = next((task.tie_breaker for task in TASKS.values() if task.tie_breaker in scores), None)
        return self.sign * scores[self.metric], -scores[second] if second else scores[LOSS]


@dataclass(frozen=True)
class _Defaults:
    values: Params = field(default_factory=dict, compare=False)  # specs are equal however they were written


class Spec(Section):
    """A validated job. Make one with `orchestrator.load_spec`."""

    name: Annotated[Text, AfterValidator(_folder_name)]
    task: TaskName = DEFAULT_TASK.name
    output: Text
    on_change: Literal["new", "error"] = "new"
    model: Model
    data: Data
    lora: Lora | None = Lora()
    vision: Vision | None = None
    objective: ObjectiveConfig = ObjectiveConfig()
    train: Train = Train()
    compute: Compute = Compute()
    sweep: Sweep | None = None
    eval: Eval = Eval()
    tracking: Tracking = Tracking()
    hub: Hub = Hub()
    hooks: Hooks = Field(default=[])
    _defaults: _Defaults = PrivateAttr(_Defaults())

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, tree: Any) -> Any:
        """Copies a tree, with the defaults that follow from other keys. Validation reports wrong types."""
        if not isinstance(tree, dict):
            return tree
        task = written_task(tree)
        tree = ({} if uses_lora(tree) else {"lora": None}) | tree
        if isinstance(objective := tree.get("objective", {}), dict):
            usual = task.defaults(objective)
            tree["objective"] = objective | {key: usual[key] for key in usual if objective.get(key) is None}
        if longest := _max_rollout_tokens(tree):
            _set_default(tree, "eval.generation.max_new_tokens", longest)
        if tree.get("sweep") is not None:
            _set_default(tree, "sweep.metric", task.goal)
        return tree

    @property
    def task_definition(self) -> TaskDefinition:
        return TASKS[self.task]

    @property
    def has_default_task(self) -> bool:
        """Whether `task` can go unsaid, in a written spec or a model card."""
        return self.task_definition is DEFAULT_TASK

    @property
    def dataset_type(self) -> DatasetType:
        return self.task_definition.dataset_type

    @property
    def goal(self) -> Goal:
        metric = self.sweep.metric if self.sweep else self.task_definition.goal
        mode = self.sweep.mode if self.sweep else None
        return Goal(metric, mode or ("min" if metric in (LOSS, *self.set_losses) else "max"))

    @property
    def modes(self) -> Modes:
        """Each part's mode. By default a new connector is trained alone, or else the language model is."""
        vision = self.vision or Vision()
        language: Mode = "lora" if self.lora else "full"
        return {
            "encoder": vision.train.encoder,
            "connector": vision.train.connector or ("full" if vision.encoder else "frozen"),
            "language": vision.train.language or ("frozen" if vision.encoder else language),
        }

    @property
    def model_files(self) -> dict[str, str]:
        """The values of those `MODEL_FILE_KEYS` that are set."""
        tree = self.model_dump(include={"model", "vision"})
        return {key: name for key in MODEL_FILE_KEYS if (name := value_at(tree, key))}

    @property
    def has_random_weights(self) -> bool:
        """Whether some of the model starts from random weights."""
        return bool(self.model.init or (self.vision and self.vision.encoder))

    @property
    def metrics(self) -> list[Metric]:
        """The metrics and rewards that score held-out completions. One in both lists counts as a reward."""
        by_name = {metric.name: metric for metric in [*self.eval.metrics, *self.objective.rewards]}
        return list(by_name.values())

    @property
    def scores_answers(self) -> bool:
        """Whether an evaluation answers each held-out prompt."""
        return bool(self.metrics) or self.dataset_type.has_labels

    @property
    def score_names(self) -> list[str]:
        """The names of all that an evaluation measures on the held-out rows."""
        reward = [REWARD] if self.objective.rewards else []
        return [LOSS, *self.task_definition.scores, *reward, *(metric.name for metric in self.metrics)]

    @property
    def set_losses(self) -> list[str]:
        """The names of the losses on `eval.sets`."""
        return list(map(loss_name, self.eval.sets))

    @property
    def max_rollout_tokens(self) -> int:
        """The most tokens that a rollout may add to its prompt, in any trial. 0 if none is sampled."""
        return _max_rollout_tokens(self.model_dump(include={"objective", "sweep"}))

    def with_params(self, params: Params) -> "Spec":
        """A copy with some dotted keys set, such as a trial's hyperparameters."""
        tree = self.model_dump()
        for key, value in params.items():
            assign(tree, key, copy.deepcopy(value))
        unset = {key: value for key, value in self._defaults.values.items() if key not in params}
        return Spec.model_validate(tree).marking_defaults(unset)

    @property
    def defaults(self) -> Params:
        """The keys that the user left out, with the values that they got."""
        tree = self.model_dump(mode="json")
        return {key: value for key, value in self._defaults.values.items() if lookup(tree, key) == [value]}

    def marking_defaults(self, defaults: Params) -> "Spec":
        marked = self.model_copy()
        marked._defaults = _Defaults(defaults)
        return marked


def _split(key: str) -> list[str]:
    """Splits a dotted key, except inside the two mappings whose keys have dots of their own."""
    return key.split(".", 2 if key.startswith(("sweep.space.", "tracking.tags.")) else -1)


def value_at(tree: Any, key: str) -> Any:
    """The value of a dotted key, or None if a section on the way is missing or is not a dict."""
    return next(iter(lookup(tree, key)), None)


def lookup(tree: Any, key: str) -> list[Any]:
    """The value of a dotted key as a list of one, or of none if it is absent. It tells absent from null."""
    for name in _split(key):
        if not (isinstance(tree, dict) and name in tree):
            return []
        tree = tree[name]
    return [tree]


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key, making the sections on the way."""
    *parents, leaf = _split(key)
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    drop_alternatives(tree, key, value)
    tree[leaf] = value


def without(tree: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Copies a tree without these dotted keys. Their sections stay."""
    tree = copy.deepcopy(tree)
    for key in keys:
        section, _, leaf = key.rpartition(".")
        del (value_at(tree, section) if section else tree)[leaf]
    return tree


def drop_alternatives(section: dict[str, Any], key: str, value: Any) -> None:
    """Makes way in its section for a dotted key: `lora.alpha_ratio` replaces `lora.alpha`, for example."""
    parent, _, leaf = key.rpartition(".")
    if value is not None and leaf in MUTUALLY_EXCLUSIVE.get(parent, ()):
        for name in MUTUALLY_EXCLUSIVE[parent]:
            section.pop(name, None)


def flatten(tree: dict[str, Any], prefix: str = "") -> Params:
    flat: Params = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def written_task(tree: dict[str, Any]) -> TaskDefinition:
    """The task of a spec that is not validated yet."""
    return TASKS.get(str(tree.get("task")), DEFAULT_TASK)


def has_random_weights(tree: dict[str, Any]) -> bool:
    return any(value_at(tree, key) is not None for key in ("model.init", "vision.encoder"))


def uses_lora(tree: dict[str, Any]) -> bool:
    """Whether the other keys leave `lora` anything to do."""
    modes = [value_at(tree, f"vision.train.{part}") for part in ("encoder", "connector")]
    modes.append(value_at(tree, "vision.train.language") or "lora")
    return "lora" in modes and not has_random_weights(tree)


def _max_rollout_tokens(tree: dict[str, Any]) -> int:
    if not isinstance(sampling := value_at(tree, "objective.generation"), dict):
        return 0
    limits = [sampling.get("max_new_tokens", Sampling().max_new_tokens)]
    match value_at(tree, "sweep.space.objective.generation.max_new_tokens"):
        case [*searched] | {"int": [*searched]}:
            limits += searched
    return max((limit for limit in limits if type(limit) is int and limit > 0), default=0)


def _set_default(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key if it is absent, in copies of the sections on the way."""
    name, _, rest = key.partition(".")
    if not rest:
        tree.setdefault(name, value)
    elif isinstance(section := tree.get(name, {}), dict):
        tree[name] = dict(section)
        _set_default(tree[name], rest, value)
