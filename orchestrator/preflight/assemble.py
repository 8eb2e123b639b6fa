"""From the pass over the data and the model's outline, to the report."""

import numpy as np

from orchestrator import text
from orchestrator.dataprep.image_detection import refuse_unreached_parts
from orchestrator.dataprep.inputs import check_references, check_settings, open_inputs
from orchestrator.dataprep.scan import Scan
from orchestrator.hub.pushing import check_before_training
from orchestrator.preflight.estimate import Cost, cheapest_and_dearest, outline, parameters
from orchestrator.preflight.report import Check, Drop, Lengths, Plan, Problem, Tokens
from orchestrator.preflight.special_tokens import MarkerFinder, unlearned_markers
from orchestrator.reporting.console import source_lines
from orchestrator.text import counted
from workers.contract.schedule import Schedule
from workers.data.sources import Source
from workers.sections.sweep import trial_count
from workers.spec import Spec

_FEW_STEPS = 10
_MANY_DROPS = 0.05
_BINS = 10


def assemble(spec: Spec, sources: list[Source]) -> Check:
    inputs = open_inputs(spec)
    check_settings(inputs.spec)
    check_references(inputs, sources)
    check_before_training(spec)
    markers = MarkerFinder(inputs.tokenizer, inputs.spec.model)
    scan = Scan(inputs, sources, markers.look)
    if not (images := int(scan.rows["images"][scan.train].sum())):
        refuse_unreached_parts(spec)
    data, (cheapest, dearest) = scan.summary, cheapest_and_dearest(inputs.spec)
    steps = [
        Schedule(
            one.train.model_copy(update={"batch_size": other.train.batch_size}), data.train_examples
        ).steps
        for one, other in ((cheapest, dearest), (dearest, cheapest))
    ]
    total, model = outline(dearest)
    trainable = sorted(parameters(one, trainable=True) for one in (outline(cheapest)[1], model))
    plan = Plan(trial_count(spec.sweep), (steps[0], steps[1]), total, (trainable[0], trainable[1]))
    cost = Cost(dearest, model, scan)
    tokens, trained = (int(scan.rows[name][scan.train].sum()) for name in ("tokens", "trained"))
    problems = _repeats(scan) + markers.problems() + unlearned_markers(inputs.tokenizer, inputs.spec.model)
    if spec.vision and not images:
        message = "No training row has an image. Name their column in data.columns.image, or remove vision."
        problems.append(Problem("no_images", message))
    return Check(
        name=spec.name,
        data=data,
        drops=[
            Drop(why, rows, scan.dropped_at[why], scan.first_drops[why]) for why, rows in data.dropped.items()
        ],
        notes=source_lines(sources) + _image_lines(spec, images),
        lengths=_lengths(np.asarray(scan.lengths), inputs.encoder.limit),
        tokens=Tokens(tokens, trained, cost.shared),
        plan=plan,
        estimate=cost.estimate(),
        problems=problems + _shortfalls(scan, plan, cost),
        error=scan.error,
    )


def _image_lines(spec: Spec, images: int) -> list[str]:
    parts = ", ".join(f"{part}: {mode}" for part, mode in spec.modes.items())
    trained = "the parts that model.adapter has" if spec.model.adapter else parts
    return [f"An epoch has {counted(images, 'image')}. Training {trained}."] * bool(spec.vision)


def _lengths(lengths: np.ndarray, limit: int) -> Lengths:
    """In bins of a round width. The longest rows share the last, so a giant does not flatten the rest."""
    least, most = int(lengths.min()), int(lengths.max())
    top = min(limit, int(np.percentile(lengths, 99.5)))
    widths = (factor * 10**power for power in range(9) for factor in (1, 2, 5))
    width = next(width for width in widths if width * _BINS > top - least)
    starts = {*range((least - 1) // width * width + 1, top + 1, width), min(least, top + 1)}
    starts = {start for start in starts if start >= least}
    starts |= {
        start for start in (-(-top // width) * width + 1, limit + 1) if least <= start <= min(most, limit + 1)
    }
    edges = [*sorted(starts or {least}), most + 1]
    counts = np.histogram(lengths, edges)[0].tolist()
    bins = [(low, high - 1, rows) for low, high, rows in zip(edges, edges[1:], counts, strict=False)]
    return Lengths(limit, int(np.median(lengths)), most, bins)


def _repeats(scan: Scan) -> list[Problem]:
    problems, train, held_out = [], np.flatnonzero(scan.train), np.flatnonzero(scan.eval)
    contents, groups = scan.rows["content"], scan.rows["group"]
    if len(again := np.delete(train, np.unique(contents[train], return_index=True)[1])):
        original = train[np.argmax(contents[train] == contents[again[0]])]
        message = (
            f"The training rows have {counted(len(again), 'duplicate')}, first {scan.place(again[0])}, "
            f"which repeats {scan.place(original)}. Remove them, unless they should weigh more."
        )
        problems.append(Problem("duplicates", message, len(again)))
    if len(seen := held_out[np.isin(groups[held_out], groups[train])]):
        twin = train[np.argmax(groups[train] == groups[seen[0]])]
        shared = "image or prompt" if scan.image_processor else "prompt"
        message = (
            f"Training has the {shared} of {counted(len(seen), 'held-out row')}, "
            f"first {scan.place(seen[0])}, "
            f"at {scan.place(twin)}. The scores would flatter the model, so remove them from one side."
        )
        problems.append(Problem("overlap", message, len(seen)))
    return problems


def _shortfalls(scan: Scan, plan: Plan, cost: Cost) -> list[Problem]:
    problems, data = [], scan.summary
    if (long := data.dropped.get("overlong", 0) + data.truncated) > _MANY_DROPS * len(scan.lengths):
        message = (
            f"{long / len(scan.lengths):.0%} of the rows are over the length limit. Raise data.max_length, "
            "if the model's context allows."
        )
        problems.append(Problem("overlong", message, long))
    if plan.steps[1] < _FEW_STEPS:
        message = (
            f"A trial has only {counted(plan.steps[1], 'step')}, so it will learn little. "
            "Raise train.epochs or train.max_steps, or lower train.batch_size."
        )
        problems.append(Problem("few_steps", message))
    if cost.memory > cost.capacity:
        message = (
            f"A worker needs about {text.size(cost.memory)}, but has {text.size(cost.capacity)} here. "
            "Set model.quantization: nf4, lower data.max_length, or use a larger machine."
        )
        problems.append(Problem("memory", message))
    return problems
