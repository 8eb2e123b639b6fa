"""The result of `check`, and how it is printed."""

import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from orchestrator import text
from orchestrator.cluster.sizing import describe_gpus
from orchestrator.dataprep.cache import DataSummary
from orchestrator.reporting import leaderboard
from orchestrator.text import counted
from workers.contract.eval_sets import SetSummary

_BAR = 30


@dataclass(frozen=True)
class Drop:
    reason: str
    rows: int
    places: list[str]  # the first few
    first: str  # place and cause


@dataclass(frozen=True)
class Lengths:
    """The tokens in each row's longest sequence, before any truncation. Overlong rows count too."""

    limit: int
    median: int
    longest: int
    histogram: list[tuple[int, int, int]]  # from, to, rows


@dataclass(frozen=True)
class Tokens:
    """The token counts of one epoch."""

    total: int
    trained: int
    shared: float  # the fraction that shared prefixes save, in a sample of batches


@dataclass(frozen=True)
class Adapted:
    """The layers of one name that get LoRA."""

    name: str
    is_expert: bool
    is_fused: bool  # whether each layer is one parameter with a matrix of every expert
    rank: int
    layers: int
    parameters: int  # of their adapters


@dataclass(frozen=True)
class Trials:
    """The trials and their sizes. A pair is the minimum and the maximum over the trials."""

    trials: int
    steps: tuple[int, int]
    parameters: int  # of the base model
    trainable: tuple[int, int]
    lr: float | None  # None if it is searched
    total_steps: tuple[int, int]  # the least and the most, of the whole job
    is_adaptive: bool  # whether held-out scores decide a trial's length
    is_race: bool  # whether `trials` is only the most
    adapted: list[Adapted]  # in the most expensive trial
    frozen_experts: int  # the parameters of the experts that it does not train


@dataclass(frozen=True)
class Estimate:
    """The cost of the most expensive trial, and of the job. Times need a known card or a local device."""

    device: str
    memory_bytes: int  # of one worker
    disk_bytes: int  # the most that the job takes in its output folder
    gpus: float  # that one trial uses
    workers: int
    strategy: str
    dtype: str
    checkpointed_layers: int
    uncalibrated: bool  # true for any GPU, since no estimate has been compared with one
    published_flops: float | None  # per second, if the times come from that and not from a measurement
    training_seconds: float | None = None
    evaluation_seconds: float | None = None
    total_seconds: tuple[float, float] | None = None  # the least and the most, of the whole job on one group
    sets_seconds: float | None = None  # the part of `evaluation_seconds` that `eval.sets` take


@dataclass(frozen=True)
class Problem:
    kind: str
    message: str
    rows: int = 0
    fix: dict[str, Any] = field(default_factory=dict)  # overrides with which a job fits in memory


@dataclass(frozen=True, repr=False)
class Check:
    """The result of `orchestrator.check`. `error` is why a run would stop, or None if it would not."""

    name: str
    data: DataSummary
    drops: list[Drop]
    notes: list[str]
    lengths: Lengths
    tokens: Tokens
    plan: Trials
    estimate: Estimate
    problems: list[Problem]
    error: str | None
    sets: dict[str, SetSummary] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `check --json` prints."""
        found = asdict(self) | {"data": self.data.to_dict()}
        del found["data"]["fingerprint"]
        return found

    def __repr__(self) -> str:
        print_check(text.console(buffer := io.StringIO()), self)
        report = Text.from_ansi(buffer.getvalue()).plain.rstrip()
        return f"{report}\n  {self.error}" if self.error else report


def print_check(console: Console, check: Check) -> None:
    bar = "█" if console.encoding.startswith("utf") else "#"
    problems = [problem.message for problem in check.problems]
    if check.error:
        problems.append("The run would stop at a row that is counted as dropped above.")
    sections = {
        "Data": _data_lines(check),
        "Length in tokens": _length_lines(check.lengths, bar),
        "Plan": _plan_lines(check.plan),
        f"Estimates, on {check.estimate.device}": _estimate_lines(check.estimate, check.plan.trials),
        counted(len(problems), "problem") if problems else "No problems found": problems,
    }
    console.print(text.printable(check.name), style="bold")
    for title, lines in sections.items():
        console.print(f"\n{title}", style="bold")
        for line in lines:
            shown = text.printable(line.replace(f" {Path.cwd()}/", " ").removeprefix(f"{Path.cwd()}/"))
            console.print(f"  {shown}", style="yellow" if lines is problems else None, soft_wrap=True)


def _data_lines(check: Check) -> list[str]:
    lines, tokens = [leaderboard.data_line(check.data)], check.tokens
    for drop in check.drops:
        places = ", ".join([*drop.places, "…"] if drop.rows > len(drop.places) else drop.places)
        lines += [f"Dropped {counted(drop.rows, 'row')} ({drop.reason}): {places}", f"  {drop.first}."]
    if check.data.truncated:
        lines.append(f"Truncated {counted(check.data.truncated, 'row')} to the length limit.")
    trained = f"{tokens.trained / tokens.total:.0%} are trained"
    shared = f"{tokens.shared:.0%} are in shared prefixes that a batch has computed already"
    shares = f": {trained}, and {shared}" if tokens.trained else " of prompts"
    return [*lines, f"An epoch has {counted(tokens.total, 'token')}{shares}.", *check.notes]


def _length_lines(lengths: Lengths, bar: str) -> list[str]:
    tallest = max(rows for _, _, rows in lengths.histogram)
    labels = [_span((low, high)) for low, high, _ in lengths.histogram]
    lines = [
        f"{label:>{max(map(len, labels))}}  {bar * -(-_BAR * rows // tallest):<{_BAR}}  {rows:,}"
        + ("  over the limit" if low > lengths.limit else "")
        for label, (low, _, rows) in zip(labels, lengths.histogram, strict=True)
    ]
    return [*lines, f"Median {lengths.median:,}, longest {lengths.longest:,}, limit {lengths.limit:,}."]


def _plan_lines(plan: Trials) -> list[str]:
    trials = f"{counted(plan.trials, 'trial')} of {_span(plan.steps)} step{'s' if plan.steps[1] > 1 else ''}"
    if plan.is_race and plan.trials > 1:
        trials = f"Up to {trials}{', most of them set aside early' if plan.trials > 2 else ''}"
    lines = [f"{trials}, at a learning rate of {plan.lr:g}." if plan.lr else f"{trials}."]
    if plan.is_adaptive and plan.steps[0] < plan.steps[1]:
        lines.append("A trial decays its rate and ends once its held-out score stops improving.")
    if plan.trials > 1:
        lines.append(f"{_span(plan.total_steps)} steps in all.")
    lines.append(f"{_span(plan.trainable)} trainable parameters, on a model of {plan.parameters:,}.")
    return [*lines, *_adapted_lines(plan)]


def _adapted_lines(plan: Trials) -> list[str]:
    lines, which = [], " in the largest trial" if plan.trainable[0] < plan.trainable[1] else ""
    for is_expert, rank in sorted({(group.is_expert, group.rank) for group in plan.adapted}):
        groups = [group for group in plan.adapted if (group.is_expert, group.rank) == (is_expert, rank)]
        names, size = ", ".join(group.name for group in groups), sum(group.parameters for group in groups)
        lines.append(f"LoRA of rank {rank}{which} on {names}: {counted(size, 'parameter')}.")
    if plan.frozen_experts:
        lines.append(f"Experts with {plan.frozen_experts:,} parameters are not adapted.")
    return lines


def _estimate_lines(estimate: Estimate, trials: int) -> list[str]:
    lines, memory = [], f"Memory: {text.size(estimate.memory_bytes)} for each worker"
    if estimate.gpus:
        gpus = describe_gpus(estimate.workers, estimate.gpus / estimate.workers, estimate.strategy)
        lines.append(f"{'Each trial' if trials > 1 else 'It'} trains in {estimate.dtype} on {gpus}.")
    if estimate.checkpointed_layers:
        memory += f", with activation checkpointing in {counted(estimate.checkpointed_layers, 'layer')}"
    lines += [f"{memory}.", f"Disk: up to {text.size(estimate.disk_bytes)} in the output folder."]
    training, evaluation = estimate.training_seconds, estimate.evaluation_seconds
    if training is None or evaluation is None or estimate.total_seconds is None:
        return [*lines, "Time: unknown. Name a known card in compute.accelerator, such as A10G."]
    total = " to ".join(dict.fromkeys(map(_estimated, estimate.total_seconds)))
    trial = f"{_estimated(training)} to train and {_estimated(evaluation)} to evaluate"
    if estimate.sets_seconds:
        trial += f", of which eval.sets take {_estimated(estimate.sets_seconds)}"
    lines.append(f"Time: {total} for the whole job{', on one group' if trials > 1 else ''}.")
    lines += [f"The longest trial takes {trial}.", "Start-up and generated answers come on top."]
    if estimate.uncalibrated:
        flops = estimate.published_flops
        rate = (
            f"the card's published {flops / 1e12:,.0f} TFLOP/s" if flops else "a matmul's speed on this GPU"
        )
        lines.append(f"These are uncalibrated: times come from {rate}, and no run has confirmed them.")
    return lines


def _estimated(seconds: float) -> str:
    return "under a second" if 0 < seconds < 1 else text.duration(seconds)


def _span(ends: tuple[int, int]) -> str:
    return "–".join(f"{end:,}" for end in dict.fromkeys(ends))
