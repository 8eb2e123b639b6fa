"""The leaderboard and its verdict as text, the same on a terminal, in a notebook and in the report."""

from dataclasses import dataclass

from orchestrator.dataprep.cache import DataSummary
from orchestrator.reporting import formatting
from orchestrator.reporting.few_rows import as_shown, few_rows_note
from orchestrator.reporting.formatting import format_param, format_score
from orchestrator.run_folder.result import RunResult, ScoreDifference, Scores, Trial, scores_of
from orchestrator.text import counted
from workers.contract.eval_sets import SetSummary
from workers.sections import LOSS
from workers.sections.eval_sets import SETS, loss_name

_FEWER_STEPS = "It had fewer steps, so its score is not what it could reach."
# The labels that do not speak for themselves.
_MEANINGS = {
    "set aside": f"was stopped early, to give the steps to other trials. {_FEWER_STEPS}",
    "cut short": f"was stopped or shortened, since time ran out. {_FEWER_STEPS}",
    "diverged": "got a loss or gradient that is not finite, as from too high a learning rate. It cannot win.",
}


@dataclass(frozen=True)
class LeaderboardRow:
    cells: list[str]
    status: str  # the trial's, or "base" for the base model and the starting adapter
    is_best: bool


def score_names(run: RunResult) -> list[str]:
    """Lists the scores to show, led by the one that ranks the trials."""
    measured = formatting.distinct_scores(scores_of(run.start or run.base))
    return list(dict.fromkeys([run.metric, *measured, *map(loss_name, run.sets)]))


def score_title(run: RunResult, score: str) -> str:
    titles = {loss_name(name): f"Loss on {name}" for name in run.sets} | {LOSS: "Held-out loss"}
    return titles.get(score, f"Held-out {score}")


def set_overlap_lines(sets: dict[str, SetSummary]) -> list[str]:
    return [
        f"{SETS}.{name} may hide forgetting: {found.overlap:,} of its {found.rows:,} rows are trained on."
        for name, found in sets.items()
        if found.overlap
    ]


def leaderboard(run: RunResult) -> tuple[list[str], list[LeaderboardRow]]:
    """Returns the headings, and rows for the trials from best to worst and then for what they began from."""
    run = as_shown(run)
    keys, names = formatting.searched_keys(trial.params for trial in run.trials), score_names(run)
    headings = ["trial", *keys.values(), "steps", *map(formatting.score_label, names)]
    if has_gaps := any(trial.gap for trial in run.trials):
        headings.append("gap to best")

    def cells(holder: Trial | Scores, gap: ScoreDifference | None) -> list[str]:
        scores = [format_score(scores_of(holder).get(name)) for name in names]
        interval = f"{gap.low:+.3f} to {gap.high:+.3f}" if gap else ""
        return [*scores, interval] if has_gaps else scores

    rows = []
    for trial in run.ranked():
        status = run.status if trial.status == "running" else trial.status
        label = _label(trial, status)
        if is_best := trial == run.best and len(run.trials) > 1:
            label += ", best"
        elif trial.gap and trial.gap.tied:
            label += ", tied"
        settings = [trial.id, *(format_param(trial.params.get(key, "–")) for key in keys), str(trial.steps)]
        rows.append(LeaderboardRow([*settings, *cells(trial, trial.gap), label], status, is_best))
    for label, scores in (("start", run.start), ("base", run.base)):
        if scores:
            baseline = [label, *("" for _ in keys), "", *cells(scores, None), ""]
            rows.append(LeaderboardRow(baseline, "base", is_best=False))
    return [*headings, "status"], rows


def _label(trial: Trial, status: str) -> str:
    return "cut short" if trial.cut_short else formatting.status_label(status)


def verdict(run: RunResult) -> list[str]:
    """Returns the lines under the leaderboard: errors, the winner's gains, and the smallest tied adapter."""
    run = as_shown(run)
    failures = [f"{trial.id} failed: {trial.error}" for trial in run.trials if trial.error]
    lines = [run.error] if run.error else failures
    if run.out_of_time:
        lines.append("sweep.max_time ended the sweep. Raise it and run again to go on.")
    labels = {_label(trial, trial.status) for trial in run.trials}
    meanings = [f'A trial marked "{label}" {_MEANINGS[label]}' for label in _MEANINGS if label in labels]
    best, smallest = run.best, run.smallest_tied
    if best is None or best.eval_loss is None:
        return lines + run.findings + meanings
    sets = {loss_name(name): summary for name, summary in run.sets.items()}
    for name in score_names(run):
        base, after = (format_score(scores_of(holder).get(name)) for holder in (run.base, best))
        change = f"{base} → {after}"
        if run.start:
            change = f"base {base}, start {format_score(scores_of(run.start).get(name))} → {after}"
        rows = sets[name].rows if name in sets else run.data.eval_rows
        lines.append(f"{score_title(run, name)}: {change} on {counted(rows, 'row')}")
    lines += filter(None, [few_rows_note(run)])
    lines += set_overlap_lines(run.sets) + run.findings + meanings
    if smallest and any(trial.gap for trial in run.trials):
        lines.append("Gaps are 95% intervals. A trial whose gap includes 0 is tied with the best.")
        if smallest.id == best.id:
            lines.append(f"Nothing smaller is tied with {best.id}.")
        else:
            sizes = f"{smallest.parameters:,} parameters against {best.parameters:,}"
            lines.append(f"Smallest tied adapter: {smallest.id}, with {sizes}.")
    return lines


def data_line(data: DataSummary) -> str:
    parts = [f"{data.train_rows:,} to train on", f"{data.eval_rows:,} held out"]
    parts += [f"{count:,} beyond {key}" for key, count in data.unused.items()]
    if data.dropped:
        parts.append(f"{sum(data.dropped.values()):,} dropped")
    blocks = f" They make {data.train_blocks:,} + {data.eval_blocks:,} blocks." if data.train_blocks else ""
    return f"Read {counted(data.rows_read, 'row')}: {', '.join(parts)}.{blocks}"
