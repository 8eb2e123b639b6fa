"""Rules for the `data` section, and for `eval.sets`."""

from workers.data.formats.dataset_type import SUPERVISED
from workers.sections.eval_sets import SETS, loss_name
from workers.spec import Spec
from workers.tasks.base import Faults


def check_data(spec: Spec) -> Faults:
    data, dataset_type = spec.data, spec.dataset_type
    if data.train_on != "assistant" and not dataset_type.is_supervised:
        yield "data.train_on", f"has no effect on task: {spec.task}. Remove it"
    if data.overlong not in ("auto", "drop") and dataset_type.joins_documents:
        reason = "which cuts documents into blocks"
        yield "data.overlong", f"has no effect on task: {spec.task}, {reason}. Remove it"
    if data.overlong == "truncate" and spec.objective.rewards:
        yield "data.overlong", "is truncate, which would cut off the end of a prompt. Set it to drop or error"
    if data.overlong == "truncate" and dataset_type.has_labels:
        yield "data.overlong", "is truncate, which would cut off the label. Set it to drop or error"
    if data.max_eval_rows and not data.evaluated:
        yield "data.max_eval_rows", "limits an evaluation that is off. Remove it"

    train, held_out = data.entries("train"), data.entries("eval")
    key = "data.columns" if data.columns else "data.format"
    if fault := dataset_type.mapping_fault(data.columns, data.format, spec.task):
        yield key, fault
    if (data.columns or data.format) and all(entry.columns or entry.format for entry in train + held_out):
        yield key, "applies to no file, since each entry has its own. Remove it"
    for key, entries in {"data.train": train, "data.eval": held_out}.items():
        for entry in entries:
            if fault := dataset_type.mapping_fault(entry.columns, entry.format, spec.task):
                yield key, f"has an entry whose {'columns' if entry.columns else 'format'} {fault}"

    shares = [entry.share for entry in train if entry.share]
    if shares and len(train) == 1:
        yield "data.train", "has one entry, which has nothing to share with. Remove share"
    if len(shares) < len(train) and sum(shares) > 1 - 1e-9:
        fix = "Lower them, or give each a share"
        yield "data.train", f"has shares that leave nothing for the entries without one. {fix}"
    if any(entry.share for entry in held_out):
        yield "data.eval", "has a share, but all of its rows are scored. Remove it"


def check_sets(spec: Spec) -> Faults:
    if spec.eval.sets and not spec.data.evaluated:
        yield SETS, "need held-out rows, with which they are scored. Set data.eval or data.eval_fraction"
    for name, settings in spec.eval.sets.items():
        key = f"{SETS}.{name}"
        if loss_name(name) in spec.score_names:
            yield key, f"gives {loss_name(name)}, which is a metric's name too. Rename one"
        mapping = f"{key}.{'columns' if settings.columns else 'format'}"
        if settings.columns and (settings.columns.chosen or settings.columns.rejected):
            yield mapping, "names a preference pair, but a set has one reply. Name it as completion"
        if fault := SUPERVISED.mapping_fault(settings.columns, settings.format, spec.task):
            yield mapping, fault
