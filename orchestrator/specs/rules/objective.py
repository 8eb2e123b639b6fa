"""Rules for the `objective` section, and for the metrics, whose names must not clash with what it logs."""

from pathlib import Path

from workers.metrics.classification import CONFIDENCE
from workers.sections import REWARD
from workers.sections.evaluation import Generation
from workers.spec import Spec
from workers.storage import is_remote
from workers.tasks import TASKS, ObjectiveConfig
from workers.tasks.base import Faults


def check_keys(spec: Spec) -> Faults:
    task = spec.task_definition
    for key, default in ObjectiveConfig():
        if key not in task.keys.model_fields and getattr(spec.objective, key) != default:
            users = " or ".join(name for name, other in TASKS.items() if key in other.keys.model_fields)
            yield f"objective.{key}", f"is for task: {users}, and this one is {task.name}. Remove it"
    yield from task.check_keys(spec.objective, spec.sweep)


def check_metrics(spec: Spec) -> Faults:
    if spec.eval.metrics and not spec.data.evaluated:
        yield "eval.metrics", "need held-out rows. Set data.eval or data.eval_fraction"
    if spec.dataset_type.has_labels and spec.eval.generation != Generation():
        yield "eval.generation", f"has no effect on task: {spec.task}, whose answers are labels. Remove it"
    rewards = {reward.name: reward for reward in spec.objective.rewards}
    for metric in [*spec.eval.metrics, *spec.objective.rewards]:
        key, name = metric.key, metric.name
        if metric.file and not (is_remote(metric.file) or Path(metric.file).is_file()):
            hint = "A path in a spec file is relative to that file"
            yield key, f"names {metric.file}, which is not a file. {hint}"
        reward = rewards.get(name, metric)
        if (reward.function, reward.options) != (metric.function, metric.options):
            yield key, f"has a {name} that differs from the one in objective.rewards. Remove it"
        if _is_reserved(spec, name):
            yield key, f"has {name}, a name that this objective logs. Give it another with name:"


def _is_reserved(spec: Spec, name: str) -> bool:
    if name == REWARD and {reward.name: reward.weight for reward in spec.objective.rewards} == {REWARD: 1}:
        return False  # a lone reward of weight 1 is the same as the rewards' sum
    if name == CONFIDENCE and spec.dataset_type.has_labels:
        return True
    logs_terms = spec.objective != ObjectiveConfig()  # plain cross-entropy logs only the loss
    return (logs_terms and name.startswith(("train_", "loss_"))) or spec.score_names.count(name) > 1
