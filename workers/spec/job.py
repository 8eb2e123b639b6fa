"""A whole spec, and dotted keys into it."""

import copy
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from workers.spec.data import Data
from workers.spec.evaluation import ACCURACY, LOG_RATIO, LOSS, MARGIN, REWARD, Eval, Goal, Metric
from workers.spec.hooks import Hooks
from workers.spec.objective import GOALS, Objective, Task, with_defaults
from workers.spec.sections import Compute, Hub, Lora, Model, Section, Text, Tracking, Train
from workers.spec.sweep import Params, Sweep
from workers.spec.vision import Modes, Vision

_RIVALS = {"lora": Lora.rivals, "train": Train.rivals}


def _folder_name(name: str) -> str:
    if name.startswith(".") or "/" in name or "\\" in name or not name.isprintable() or len(name) > 100:
        raise ValueError("names a folder, so give it up to 100 characters, no slash and no leading dot")
    return name


class Spec(Section):
    """A validated job. Make one with `orchestrator.load_spec`."""

    name: Annotated[Text, AfterValidator(_folder_name)]
    task: Task = "sft"
    output: Text
    on_change: Literal["new", "error"] = "new"
    model: Model
    data: Data
    lora: Lora | None = Lora()
    vision: Vision | None = None
    objective: Objective = Objective()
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
    def goal(self) -> Goal:
        metric = self.sweep.metric if self.sweep else GOALS.get(self.task, LOSS)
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
    def is_new(self) -> bool:
        """Whether some of the model starts from random weights."""
        return bool(self.model.init or (self.vision and self.vision.encoder))

    @property
    def metrics(self) -> list[Metric]:
        """All that score held-out answers. One that is in both lists counts as the reward."""
        return list({one.name: one for one in [*self.eval.metrics, *self.objective.rewards]}.values())

    @property
    def score_names(self) -> list[str]:
        """Of what an evaluation measures."""
        own = [ACCURACY, MARGIN, LOG_RATIO] if self.task == "dpo" else [REWARD] * bool(self.objective.rewards)
        return [LOSS, *own, *(metric.name for metric in self.metrics)]

    @property
    def most_sampled(self) -> int:
        """The tokens that sampling may add to a prompt, in any trial."""
        searched = self.sweep.space.get("objective.generation.max_new_tokens") if self.sweep else None
        limits = searched if isinstance(searched, list) else [searched.high] if searched else []
        return (
            int(max([self.objective.generation.max_new_tokens, *limits])) if self.objective.generation else 0
        )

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
    rivals = _RIVALS.get(".".join(parents), ())
    if leaf in rivals and value is not None:
        for rival in rivals:
            tree.pop(rival, None)
    tree[leaf] = value


def flatten(tree: dict[str, Any], prefix: str = "") -> Params:
    flat: Params = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
