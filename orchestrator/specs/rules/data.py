"""Rules for the `data` section."""

from workers.spec import Spec
from workers.tasks.base import Faults


def check_task_options(spec: Spec) -> Faults:
    no_effect = f"has no effect on task: {spec.task}"
    if spec.data.train_on != "assistant" and not spec.dataset_type.is_supervised:
        yield "data.train_on", f"{no_effect}. Remove it"
    if spec.data.overlong != "drop" and spec.dataset_type.joins_documents:
        yield "data.overlong", f"{no_effect}, which cuts documents into blocks. Remove it"
    if spec.data.overlong == "truncate" and spec.objective.rewards:
        yield "data.overlong", "is truncate, which would cut off the end of a prompt. Set it to drop or error"


def check_entries(spec: Spec) -> Faults:
    data = spec.data
    train, held_out = data.entries("train"), data.entries("eval")
    key = "data.columns" if data.columns else "data.format"
    if fault := spec.dataset_type.mapping_fault(data.columns, data.format, spec.task):
        yield key, fault
    if (data.columns or data.format) and all(entry.columns or entry.format for entry in train + held_out):
        yield key, "applies to no file, since each entry has its own. Remove it"

    yield from _check_mappings(spec, "train")
    shares = [entry.share for entry in train if entry.share]
    if shares and len(train) == 1:
        yield "data.train", "has one entry, which has nothing to share with. Remove share"
    if len(shares) < len(train) and sum(shares) > 1 - 1e-9:
        fix = "Lower them, or give each a share"
        yield "data.train", f"has shares that leave nothing for the entries without one. {fix}"

    yield from _check_mappings(spec, "eval")
    if any(entry.share for entry in held_out):
        yield "data.eval", "has a share, but all of its rows are scored. Remove it"
    if data.max_eval_rows and not data.evaluated:
        yield "data.max_eval_rows", "limits an evaluation that is off. Remove it"


def _check_mappings(spec: Spec, split: str) -> Faults:
    for entry in spec.data.entries(split):
        if fault := spec.dataset_type.mapping_fault(entry.columns, entry.format, spec.task):
            yield f"data.{split}", f"has an entry whose {'columns' if entry.columns else 'format'} {fault}"
