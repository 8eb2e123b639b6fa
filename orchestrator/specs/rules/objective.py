"""Rules for the keys that depend on the task."""

from collections.abc import Sequence
from pathlib import Path

from workers.sections import LOSS, REWARD
from workers.spec import Spec
from workers.tasks import TASKS, ObjectiveConfig

Rules = dict[str, Sequence[object]]  # for each key, its complaints, of which the false ones do not apply
_MEASURED = ("nll", "kl", "tied_groups", "answer_tokens", "greedy_reward")  # each is logged as train_<name>


def objective_rules(spec: Spec) -> Rules:
    task, unset = spec.task_definition, ObjectiveConfig()
    rules: Rules = {}
    for key in ObjectiveConfig.model_fields:
        if key not in task.keys.model_fields and getattr(spec.objective, key) != getattr(unset, key):
            users = " or ".join(name for name, other in TASKS.items() if key in other.keys.model_fields)
            rules[f"objective.{key}"] = [f"is for task: {users}, and this one is {task.name}. Remove it"]
    return rules or {key: [fault] for key, fault in task.check_keys(spec.objective)}


def task_rules(spec: Spec) -> Rules:
    task, data = spec.task, spec.data
    return {
        "data.train_on": (
            not spec.dataset_type.is_supervised
            and data.train_on != "assistant"
            and f"has no effect on task: {task}. Remove it",
        ),
        "data.overlong": (
            spec.dataset_type.joins_documents
            and data.overlong != "drop"
            and f"has no effect on task: {task}, which cuts documents into blocks. Remove it",
            spec.objective.rewards
            and data.overlong == "truncate"
            and "is truncate, which would cut off the end of a prompt. Set it to drop or error",
        ),
    }


def metric_rules(spec: Spec) -> Rules:
    goal, names = spec.goal, spec.score_names
    own_functions = [metric.name for metric in spec.metrics if metric.function]
    rules: Rules = {key: _entry_faults(spec, key) for key in ("eval.metrics", "objective.rewards")}
    return rules | {
        "sweep.metric": (
            goal.metric not in names
            and f"is {goal.metric}, which is not measured. "
            + (f"Use one of {', '.join(names)}" if names[1:] else "List it in eval.metrics"),
            spec.sweep
            and goal.metric in own_functions
            and not spec.sweep.mode
            and "is your own function, so say which way is better: set sweep.mode to max or min",
            *(
                f"is {goal.metric}, which the searched {key} scales. Use "
                + " or ".join(name for name in spec.task_definition.scores if name not in scaled)
                for key, scaled in spec.task_definition.scaled_scores.items()
                if spec.sweep and f"objective.{key}" in spec.sweep.space and goal.metric in scaled
            ),
        ),
        "sweep.mode": (
            goal.metric not in own_functions
            and (goal.mode == "min") != (goal.metric == LOSS)
            and f"is {goal.mode}, which would pick the worst {goal.metric}. Remove it",
        ),
    }


def _entry_faults(spec: Spec, key: str) -> list[str]:
    entries = spec.eval.metrics if key == "eval.metrics" else spec.objective.rewards
    rewards = {reward.name: reward for reward in spec.objective.rewards}
    is_plain = spec.dataset_type.is_supervised and spec.objective == ObjectiveConfig()
    faults = []
    if key == "eval.metrics" and entries and not spec.data.evaluated:
        faults.append("need held-out rows. Set data.eval or data.eval_fraction")
    for entry in entries:
        name, twin = entry.name, rewards.get(entry.name, entry)
        if entry.file and not Path(entry.file).is_file():
            faults.append(
                f"names {entry.file}, which is not a file. A path in a spec file is relative to that file"
            )
        if (twin.function, twin.options) != (entry.function, entry.options):
            faults.append(f"has a {name} that differs from the one in objective.rewards. Remove it")
        # Any other objective logs scores of its own. A lone reward of weight 1 is the same as their sum.
        is_the_sum = name == REWARD and list(rewards) == [name] and rewards[name].weight == 1
        taken = spec.score_names.count(name) > 1 or name.startswith(("train_", "loss_")) or name in _MEASURED
        if taken and not (is_plain or is_the_sum):
            faults.append(f"has {name}, a name that this objective logs. Give it another with name:")
    return faults
