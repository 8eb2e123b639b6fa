"""A whole spec: its sections, the defaults that depend on other keys, and dotted keys into it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from workers.data.formats.dataset_type import DatasetType
from workers.sections.base import Section, Text
from workers.sections.data import Data
from workers.sections.evaluation import LOSS, REWARD, Eval, Metric, Sampling
from workers.sections.hooks import Hooks
from workers.sections.sweep import Params, Sweep
from workers.sections.training import Compute, Hub, Lora, Model, Tracking, Train
from workers.sections.vision import Modes, Vision
from workers.tasks import DEFAULT_TASK, TASKS, ObjectiveConfig, TaskDefinition

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[tuple(TASKS)]

_LORA_LR = 2e-4
_NEW_MODEL_LR_SCALE = 5
_MUTUALLY_EXCLUSIVE = {"lora": Lora.mutually_exclusive, "train": Train.mutually_exclusive}


def _folder_name(name: str) -> str:
    if name.startswith(".") or "/" in name or "\\" in name or not name.isprintable() or len(name) > 100:
        raise ValueError("names a folder, so give it up to 100 characters, no slash and no leading dot")
    return name


@dataclass(frozen=True)
class Goal:
    """What makes one evaluation better than another."""

    metric: str = LOSS
    mode: str = "min"

    @property
    def sign(self) -> int:
        return 1 if self.mode == "min" else -1

    def cost(self, scores: Mapping[str, Any]) -> tuple[float, float]:
        """Lower is better. Task metrics often tie, and then the task's tie-breaker or the loss decides."""
        own = next((task.tie_breaker for task in TASKS.values() if task.tie_breaker in scores), None)
        return self.sign * scores[self.metric], -scores[own] if own else scores[LOSS]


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

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, tree: Any) -> Any:
        return with_defaults(tree) if isinstance(tree, dict) else tree

    @property
    def task_definition(self) -> TaskDefinition:
        return TASKS[self.task]

    @property
    def dataset_type(self) -> DatasetType:
        return self.task_definition.dataset_type

    @property
    def goal(self) -> Goal:
        metric = self.sweep.metric if self.sweep else self.task_definition.goal
        return Goal(metric, (self.sweep and self.sweep.mode) or ("min" if metric == LOSS else "max"))

    @property
    def modes(self) -> Modes:
        """How each part of the model is trained."""
        return (self.vision or Vision()).modes(self.lora is not None)

    @property
    def model_files(self) -> dict[str, str]:
        """The keys that are set, among those that may name a model's files."""
        named = {
            f"model.{key}": getattr(self.model, key)
            for key in ("name", "adapter", "tokenizer", "chat_template")
        }
        named["vision.encoder"] = self.vision and self.vision.encoder
        return {key: name for key, name in named.items() if name}

    @property
    def has_random_weights(self) -> bool:
        """Whether some of the model starts from random weights."""
        return bool(self.model.init or (self.vision and self.vision.encoder))

    @property
    def metrics(self) -> list[Metric]:
        """All that score held-out answers. One that is in both lists counts as the reward."""
        return list({one.name: one for one in [*self.eval.metrics, *self.objective.rewards]}.values())

    @property
    def score_names(self) -> list[str]:
        """Of what an evaluation measures."""
        reward = [REWARD] if self.objective.rewards else []
        return [LOSS, *self.task_definition.scores, *reward, *(metric.name for metric in self.metrics)]

    @property
    def max_rollout_tokens(self) -> int:
        """The tokens that sampling may add to a prompt, in any trial."""
        searched = self.sweep.space.get("objective.generation.max_new_tokens") if self.sweep else None
        limits = searched if isinstance(searched, list) else [searched.high] if searched else []
        return (
            int(max([self.objective.generation.max_new_tokens, *limits])) if self.objective.generation else 0
        )

    is_new, most_sampled = has_random_weights, max_rollout_tokens

    def with_params(self, params: Params) -> "Spec":
        tree = self.model_dump()
        for key, value in params.items():
            assign(tree, key, copy.deepcopy(value))
        return Spec.model_validate(tree)


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key. It displaces its rival, as `lora.alpha_ratio` does `lora.alpha`."""
    # Keys inside these two mappings have dots of their own.
    depth = 2 if key.startswith(("sweep.space.", "tracking.tags.")) else -1
    *parents, leaf = key.split(".", depth)
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    mutually_exclusive = _MUTUALLY_EXCLUSIVE.get(".".join(parents), ())
    if leaf in mutually_exclusive and value is not None:
        for rival in mutually_exclusive:
            tree.pop(rival, None)
    tree[leaf] = value


def flatten(tree: dict[str, Any], prefix: str = "") -> Params:
    flat: Params = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def with_defaults(tree: dict[str, Any]) -> dict[str, Any]:
    """A spec's keys, with those filled in whose default follows another. Wrong types are left as they are."""
    task, objective = written_task(tree), tree.get("objective", {})
    tree = ({} if is_adapted(tree) else {"lora": None}) | tree
    if isinstance(objective, dict):
        usual = task.defaults(objective)
        tree["objective"] = objective | {key: usual[key] for key in usual if objective.get(key) is None}
        if isinstance(sampling := tree["objective"].get("generation"), dict):
            limits = [sampling.get("max_new_tokens", Sampling().max_new_tokens), *_searched_limits(tree)]
            if whole := [limit for limit in limits if type(limit) is int and limit > 0]:
                _set_default(tree, ["eval", "generation", "max_new_tokens"], max(whole))
    scale = task.full_lr_scale if tree.get("lora", {}) is None else task.lr_scale
    rate = _LORA_LR * (_NEW_MODEL_LR_SCALE if is_new(tree) else scale)
    _set_default(tree, ["train", "lr"], float(f"{rate:.3g}"))
    if task.goal != LOSS and tree.get("sweep") is not None:
        _set_default(tree, ["sweep", "metric"], task.goal)
    return tree


def written_task(tree: dict[str, Any]) -> TaskDefinition:
    """The task of a spec that is not validated yet."""
    return TASKS.get(str(tree.get("task")), DEFAULT_TASK)


def is_new(tree: dict[str, Any]) -> bool:
    return _at(tree, "model", "init") is not None or _at(tree, "vision", "encoder") is not None


def is_adapted(tree: dict[str, Any]) -> bool:
    """Whether the other keys leave `lora` anything to do."""
    encoder, connector, language = (
        _at(tree, "vision", "train", part) for part in ("encoder", "connector", "language")
    )
    return not is_new(tree) and "lora" in (encoder, connector, language or "lora")


def _at(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _searched_limits(tree: dict[str, Any]) -> list[Any]:
    found = _at(tree, "sweep", "space", "objective.generation.max_new_tokens")
    found = found.get("int") if isinstance(found, dict) else found
    return found if isinstance(found, list) else []


def _set_default(tree: dict[str, Any], keys: list[str], value: Any) -> None:
    """In copies of the sections on the way."""
    if len(keys) == 1:
        tree.setdefault(keys[0], value)
    elif isinstance(section := tree.get(keys[0], {}), dict):
        tree[keys[0]] = dict(section)
        _set_default(tree[keys[0]], keys[1:], value)
