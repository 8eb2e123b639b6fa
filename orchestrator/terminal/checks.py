"""What `check` and `doctor` find, as people read it."""

import io
from pathlib import Path

from rich.console import Console
from rich.text import Text

from orchestrator.checking.report import Check, Lengths
from orchestrator.doctor import Finding
from orchestrator.plan import counted
from orchestrator.terminal import text
from orchestrator.views import board

_BAR = 30
_MARKS = {"ok": "green", "note": "dim", "warning": "yellow", "failed": "red"}


def print_check(console: Console, check: Check) -> None:
    bar = "█" if console.encoding.startswith("utf") else "#"
    problems = [problem.message for problem in check.problems]
    problems += ["The run would stop at a row that is counted as dropped above."] * bool(check.error)
    sections = {
        "Data": _data_lines(check),
        "Length in tokens": _length_lines(check.lengths, bar),
        "Plan": _plan_lines(check),
        f"Estimates, on {check.estimate.device}": _estimate_lines(check),
        counted(len(problems), "problem") if problems else "No problems found": problems,
    }
    console.print(text.printable(check.name), style="bold")
    for title, lines in sections.items():
        console.print(f"\n{title}", style="bold")
        for line in lines:
            shown = text.printable(line.replace(f" {Path.cwd()}/", " ").removeprefix(f"{Path.cwd()}/"))
            console.print(f"  {shown}", style="yellow" if lines is problems else None, soft_wrap=True)


def as_text(check: Check) -> str:
    print_check(text.console(buffer := io.StringIO()), check)
    return Text.from_ansi(buffer.getvalue()).plain.rstrip() + f"\n  {check.error}" * bool(check.error)


def _data_lines(check: Check) -> list[str]:
    lines, tokens = [board.data_line(check.data)], check.tokens
    for drop in check.drops:
        places = ", ".join([*drop.places, *["…"] * (drop.rows > len(drop.places))])
        lines += [f"Dropped {counted(drop.rows, 'row')} ({drop.reason}): {places}", f"  {drop.first}."]
    if check.data.truncated:
        lines.append(f"Truncated {counted(check.data.truncated, 'row')} to the length limit.")
    shares = (
        f": {tokens.trained / tokens.total:.0%} are trained, "
        f"and {tokens.shared:.0%} are in common starts that a batch has computed already"
    )
    lines.append(
        f"An epoch has {counted(tokens.total, 'token')}{shares if tokens.trained else ' of prompts'}."
    )
    return lines + check.notes


def _length_lines(lengths: Lengths, bar: str) -> list[str]:
    tallest = max(rows for _, _, rows in lengths.histogram)
    labels = [_span((low, high)) for low, high, _ in lengths.histogram]
    lines = [
        f"{label:>{max(map(len, labels))}}  {bar * -(-_BAR * rows // tallest):<{_BAR}}  {rows:,}"
        + "  over the limit" * (low > lengths.limit)
        for label, (low, _, rows) in zip(labels, lengths.histogram, strict=True)
    ]
    return [*lines, f"Median {lengths.median:,}, longest {lengths.longest:,}, limit {lengths.limit:,}."]


def _plan_lines(check: Check) -> list[str]:
    plan = check.plan
    return [
        f"{counted(plan.trials, 'trial')} of {_span(plan.steps)} step{'s' * (plan.steps[1] > 1)}.",
        f"{_span(plan.trainable)} trainable parameters, on a model of {plan.parameters:,}.",
    ]


def _estimate_lines(check: Check) -> list[str]:
    estimate, trials = check.estimate, check.plan.trials
    memory = f"Memory: {text.size(estimate.memory_bytes)} for each worker."
    if estimate.training_seconds is None or estimate.evaluation_seconds is None:
        return [memory, "Time: unknown, since this machine has no GPU to measure."]
    training, evaluation = estimate.training_seconds, estimate.evaluation_seconds
    time = f"Time: {text.duration(training)} to train and {text.duration(evaluation)} to evaluate"
    if trials > 1:
        time += f" a trial; {text.duration(trials * (training + evaluation))} for all, in turn and to the end"
    return [memory, f"{time}.", "Start-up and generated answers come on top."]


def _span(ends: tuple[int, int]) -> str:
    return "–".join(f"{end:,}" for end in dict.fromkeys(ends))


def print_findings(console: Console, findings: list[Finding]) -> None:
    area = None
    for finding in findings:
        if finding.area != area:
            console.line(bool(area))
            console.print((area := finding.area).capitalize(), style="bold")
        mark = (f"  {finding.status:<8} ", _MARKS[finding.status])
        console.print(Text.assemble(mark, text.printable(finding.message)), soft_wrap=True)
