"""Builds `check`'s report from a scan of the data and a model on the meta device."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orchestrator.dataprep.eval_sets import SetSources, encode_sets
from orchestrator.dataprep.image_detection import refuse_unreached_parts
from orchestrator.dataprep.inputs import check_references, check_settings, open_inputs
from orchestrator.dataprep.meter import Report
from orchestrator.dataprep.overlong import MANY_OVERLONG
from orchestrator.dataprep.scan import Scan
from orchestrator.hub.pushing import check_before_training
from orchestrator.preflight.adapted import adapted_layers, frozen_experts
from orchestrator.preflight.disk import disk_bytes, disk_problems
from orchestrator.preflight.estimate import CostModel
from orchestrator.preflight.footprint import SAMPLED_ROWS, Footprint, RowSample, min_max_trials
from orchestrator.preflight.machines import machine_for
from orchestrator.preflight.remedies import memory_problem
from orchestrator.preflight.report import Check, Drop, Estimate, Lengths, Problem, Tokens, Trials
from orchestrator.preflight.special_tokens import SpecialTokenChecker
from orchestrator.reporting.console import source_lines, unscored_lines
from orchestrator.run_folder.folder import as_it_would_resume
from orchestrator.run_folder.trained_rows import history_notes, history_of
from orchestrator.sweep.planner import is_race, least_work, max_trials, most_work
from orchestrator.sweep.plateau import shortest_schedule
from orchestrator.text import counted
from workers.contract.plan import Plan
from workers.data.sources import Source
from workers.model.meta import meta_model
from workers.model.weights import adapter_notes
from workers.sections.sweep import LR
from workers.spec import Spec

_FEW_STEPS = 10
_BINS = 10
_NOTICEABLE_SECONDS = 30


def assemble(spec: Spec, sources: list[Source], sets: SetSources, report: Report) -> Check:
    spec, kept_defaults = as_it_would_resume(spec, sources, sets)
    inputs = open_inputs(spec)
    check_settings(inputs.spec)
    check_references(inputs, sources)
    check_before_training(spec)
    special_tokens = SpecialTokenChecker(inputs.tokenizer, inputs.spec.model)
    history = history_of(spec)
    scan = Scan(inputs, sources, special_tokens.marker_in, special_tokens.note, history, report)
    encoded = encode_sets(spec, inputs.encoder, sets)
    hashes, system = np.concatenate([scan.trained, history.trained]), scan.rows.shared.get("system")
    summaries = {found.name: found.summarize(hashes, system or spec.data.system) for found in encoded}
    if not (images := scan.train_total("images")):
        refuse_unreached_parts(spec)
    cheapest, costliest = min_max_trials(inputs.spec)
    footprint, machine = Footprint(inputs.spec, _sample(scan)), machine_for(inputs.spec)
    size = footprint.size_on([machine.node], free=[machine.node])
    total, model = footprint.model(size.strategy)
    trainable = [trial.num_parameters(only_trainable=True) for trial in (meta_model(cheapest)[1], model)]
    job = scan.summary.plan(inputs.spec, inputs.hidden_size)
    shortest, longest = (
        _at_batch_size_of(job, cheapest, costliest),
        _at_batch_size_of(job, costliest, cheapest),
    )
    least, most = least_work(job, shortest), most_work(job, longest)
    searches_lr = spec.sweep and (LR in spec.sweep.space or (is_race(job) and spec.train.lr == "auto"))
    plan = Trials(
        trials=max_trials(job),
        steps=(shortest_schedule(shortest).steps, longest.steps),
        parameters=total,
        trainable=(min(trainable), max(trainable)),
        lr=None if searches_lr or shortest.lr != longest.lr else longest.lr,
        total_steps=(least.steps, most.steps),
        is_adaptive=job.is_adaptive,
        is_race=is_race(job),
        adapted=adapted_layers(model),
        frozen_experts=frozen_experts(model),
    )
    cost = CostModel(footprint, size, machine, scan)
    disk = disk_bytes(job, total, max(trainable), scan.train_total("tokens"))
    estimate = cost.estimate(least, most, disk, [row for found in encoded for row in found.examples])
    notes = [*source_lines(sources), *scan.notes, *history_notes(spec, history)]
    notes += [*unscored_lines(scan.summary, spec), *adapter_notes(spec, model)]
    problems = [*_repeats(scan), *special_tokens.problems(), *_costly_evaluation(spec, estimate, scan)]
    problems += [Problem("labels", message) for message in scan.label_problems]
    notes += [line for found in encoded for line in found.notes()]
    problems += [Problem("set_overlap", line, found.overlap) for found, line in summaries.values() if line]
    problems += disk_problems(spec.output, disk)
    notes += filter(None, [kept_defaults, machine.note])
    if spec.vision:
        parts = ", ".join(f"{part}: {mode}" for part, mode in spec.modes.items())
        trained = "the parts that model.adapter has" if spec.model.adapter else parts
        notes.append(f"An epoch has {counted(images, 'image')}. Training {trained}.")
    if spec.vision and not images:
        message = "No training row has an image. Name their column in data.columns.image, or remove vision."
        problems.append(Problem("no_images", message))
    problems += _shortfalls(scan, plan)
    problems += filter(None, [machine.problem, memory_problem(footprint, size, [machine.node])])
    dropped, first_drops = scan.summary.dropped, scan.rows.first_drops
    return Check(
        name=spec.name,
        data=scan.summary,
        drops=[Drop(why, rows, scan.dropped_at[why], first_drops[why]) for why, rows in dropped.items()],
        notes=notes,
        lengths=_lengths(np.asarray(scan.lengths), inputs.encoder.limit),
        tokens=Tokens(scan.train_total("tokens"), scan.train_total("trained"), cost.shared_fraction()),
        plan=plan,
        estimate=estimate,
        problems=problems,
        error=scan.error or next((found.error for found in encoded if found.error), None),
        sets={name: summary for name, (summary, _) in summaries.items()},
    )


def _sample(scan: Scan) -> RowSample:
    longest, rows = int(scan.rows["longest"].max()), scan.summary.train_examples
    examples = scan.examples[:SAMPLED_ROWS]
    return RowSample(longest, examples, rows, scan.image_sequences, scan.encoder.image_processor)


def _at_batch_size_of(job: Plan, trial: Spec, opposite: Spec) -> Plan:
    """Plans a trial at the opposite trial's batch size, since larger batches make fewer steps."""
    return replace(job, spec=trial).for_trial({"train.batch_size": opposite.train.batch_size})


def _lengths(lengths: np.ndarray, limit: int) -> Lengths:
    """Bins lengths by a round width. The longest share the last bin, so outliers do not flatten the rest."""
    least, most = int(lengths.min()), int(lengths.max())
    top = min(limit, int(np.percentile(lengths, 99.5)))
    widths = (factor * 10**power for power in range(9) for factor in (1, 2, 5))
    width = next(width for width in widths if width * _BINS > top - least)
    starts = {*range((least - 1) // width * width + 1, top + 1, width), min(least, top + 1)}
    starts = {start for start in starts if start >= least}
    tail = (-(-top // width) * width + 1, limit + 1)  # the outliers' bin, and the overlong rows'
    starts |= {start for start in tail if least <= start <= min(most, limit + 1)}
    edges = [*sorted(starts or {least}), most + 1]
    counts = np.histogram(lengths, edges)[0].tolist()
    bins = [(low, high - 1, rows) for low, high, rows in zip(edges, edges[1:], counts, strict=False)]
    return Lengths(limit, int(np.median(lengths)), most, bins)


def _repeats(scan: Scan) -> Iterator[Problem]:
    train, contents = np.flatnonzero(scan.train), scan.rows["content"]
    if len(again := np.delete(train, np.unique(contents[train], return_index=True)[1])):
        original = train[np.argmax(contents[train] == contents[again[0]])]
        first = f"first {scan.place(again[0])}, which repeats {scan.place(original)}"
        cause = f"The training rows have {counted(len(again), 'duplicate')}, {first}"
        yield Problem("duplicates", f"{cause}. Remove them, unless they should weigh more.", len(again))
    if scan.overlap:
        yield Problem("overlap", scan.overlap, scan.summary.overlap or 0)


def _costly_evaluation(spec: Spec, estimate: Estimate, scan: Scan) -> Iterator[Problem]:
    training, evaluation = estimate.training_seconds, estimate.evaluation_seconds
    if not (training and evaluation):
        return
    sets, held_out = estimate.sets_seconds or 0, counted(scan.summary.eval_rows, "held-out row")
    costs = [(held_out, evaluation - sets, "Set data.max_eval_rows")] if spec.data.eval else []
    for rows, seconds, fix in [*costs, ("eval.sets", sets, "Lower their max_rows or max_length")]:
        if seconds > max(training / 2, _NOTICEABLE_SECONDS):
            cause = f"Scoring {rows} will take {seconds / (training + evaluation):.0%} of a trial's time"
            yield Problem("evaluation", f"{cause}. {fix}, or raise train.eval_every.")


def _shortfalls(scan: Scan, plan: Trials) -> Iterator[Problem]:
    long = scan.summary.dropped.get("overlong", 0) + scan.summary.truncated
    if long > MANY_OVERLONG * len(scan.lengths):
        cause = f"{long / len(scan.lengths):.0%} of the rows are over the length limit"
        yield Problem("overlong", f"{cause}. Raise data.max_length, if the model's context allows.", long)
    if plan.steps[1] < _FEW_STEPS:
        cause = f"A trial has only {counted(plan.steps[1], 'step')}, so it will learn little"
        fix = "Raise train.epochs or train.max_steps, or lower train.batch_size"
        yield Problem("few_steps", f"{cause}. {fix}.")
