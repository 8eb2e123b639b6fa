"""A whole spec, and dotted keys into it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from workers.spec.data import Data
from workers.spec.evaluation import LOSS, Eval, Goal
from workers.spec.hooks import Hooks
from workers.spec.sections import Compute, Hub, Lora, Model, Section, Text, Tracking, Train
from workers.spec.sweep import Params, Sweep

_RIVALS = {"lora": Lora.rivals, "train": Train.rivals}


def _folder_name(name: str) -> str:
    if name.startswith(".") or "/" in name or "\\" in name or not name.isprintable() or len(name) > 100:
        raise ValueError("names a folder, so give it up to 100 characters, no slash and no leading dot")
    return name


class Spec(Section):
    """A validated job. Make one with `orchestrator.load_spec`."""

    name: Annotated[Text, AfterValidator(_folder_name)]
    task: Literal["sft"] = "sft"
    output: Text
    on_change: Literal["new", "error"] = "new"
    model: Model
    data: Data
    lora: Lora | None = Lora()
    train: Train = Train()
    compute: Compute = Compute()
    sweep: Sweep | None = None
    eval: Eval = Eval()
    tracking: Tracking = Tracking()
    hub: Hub = Hub()
    hooks: Hooks = Field(default=[])

    @property
    def goal(self) -> Goal:
        if self.sweep is None:
            return Goal()
        return Goal(self.sweep.metric, self.sweep.mode or ("min" if self.sweep.metric == LOSS else "max"))

    def with_params(self, params: Params) -> "Spec":
        tree = self.model_dump()
        for key, value in params.items():
            assign(tree, key, value)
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
