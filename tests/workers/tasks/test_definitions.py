"""Each task's definition is complete, and the rest of the source reads it in place of the task's name."""

import ast
from pathlib import Path

import pytest

import workers
from workers.tasks import TASKS, ObjectiveConfig

ROOT = Path(workers.__file__).parent.parent
DEFINITIONS = {"DEFAULT_TASK", *(name.upper() for name in TASKS)}


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_task_has_a_loss_module_and_its_keys_are_in_the_spec(task):
    assert (ROOT / "workers/objectives" / f"{task.loss_module}.py").is_file()
    assert task.keys.model_fields.keys() <= ObjectiveConfig.model_fields.keys()


def test_the_objectives_keys_keep_the_order_of_stored_specs_and_model_cards():
    stored = ["label_smoothing", "focal_gamma", "token_weights", "self_critical"]
    stored += ["beta", "num_generations", "rewards", "generation"]
    assert list(ObjectiveConfig.model_fields)[: len(stored)] == stored


def is_a_task(node):
    match node:
        case ast.Constant(value=str(name)):
            return name in TASKS
        case ast.Attribute(attr="task" | "task_definition"):
            return True
        case ast.Attribute(value=inner, attr="name"):
            return is_a_task(inner)
        case ast.Name(id=name):
            return name in DEFINITIONS
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            return any(map(is_a_task, items))
    return False


def compared(node):
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.Match():
            return [node.subject]
        case ast.MatchValue():
            return [node.value]
    return []


def compares_a_task(source):
    return any(is_a_task(side) for node in ast.walk(ast.parse(source)) for side in compared(node))


@pytest.mark.parametrize(
    "source",
    [
        "name == 'dpo'",
        "name in ('sft', 'other')",
        "spec.task != wanted",
        "definition is DEFAULT_TASK",
        "spec.task_definition.name == wanted",
        "match name:\n case 'grpo': pass",
    ],
)
def test_each_way_to_compare_a_task_is_found(source):
    assert compares_a_task(source)
    assert not compares_a_task("spec.task_definition.goal == LOSS")


def test_at_most_three_files_compare_a_tasks_name():
    files = [file for package in ("orchestrator", "workers") for file in (ROOT / package).rglob("*.py")]
    # An import spells out what other tools do in each of their own tasks, which a new one of ours is not.
    files = [file for file in files if file.parent != ROOT / "orchestrator/preflight/importing"]
    comparing = [str(file.relative_to(ROOT)) for file in files if compares_a_task(file.read_text("utf-8"))]
    assert files and len(comparing) <= 3, comparing
