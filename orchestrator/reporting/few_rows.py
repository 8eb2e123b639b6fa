"""When rows are too few for an interval to mean anything. Stored results and JSON keep theirs regardless."""

from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from orchestrator.run_folder.result import RunResult
from orchestrator.sweep.bootstrap import resampling_units
from workers.contract.checkpoint import SCORED_ROWS
from workers.contract.eval_sets import scored_rows_file
from workers.data.shards import read_table
from workers.errors import StoreError
from workers.sections.eval_sets import loss_name
from workers.storage import Folder, is_remote

# A bootstrap of fewer prompts gives intervals that are too narrow.
FEWEST_PROMPTS = 10
NO_INTERVALS = f"Intervals need {FEWEST_PROMPTS} distinct prompts or more."


def distinct_prompts(table: pa.Table, score: str) -> int:
    """Counts what a bootstrap of this score resamples."""
    scored = table.filter(table[score].is_valid()) if score in table.column_names else table
    return len(set(resampling_units(scored)))


def few_rows_note(run: RunResult) -> str | None:
    if not (run.best and run.data.eval_rows) or (prompts := _ranking_prompts(run)) >= FEWEST_PROMPTS:
        return None
    scored = "1 distinct held-out row is" if prompts == 1 else f"{prompts} distinct held-out rows are"
    return f"{scored} too few to tell a real difference from chance. That takes {FEWEST_PROMPTS} or more."


def as_shown(run: RunResult) -> RunResult:
    """Drops the gaps, and with them the ties, if they come from too few prompts."""
    if not (any(trial.gap for trial in run.trials) and few_rows_note(run)):
        return run
    return replace(run, trials=[replace(trial, gap=None) for trial in run.trials], smallest_tied=None)


def _ranking_prompts(run: RunResult) -> int:
    """Counts the prompts that rank the trials, or their rows if the winner's scores are not on this disk."""
    assert run.best
    of_sets = {loss_name(name): (scored_rows_file(name), found.rows) for name, found in run.sets.items()}
    file, rows = of_sets.get(run.metric, (SCORED_ROWS, run.data.eval_examples))
    with suppress(OSError, StoreError):
        if not is_remote(run.path):
            return distinct_prompts(read_table(Folder(run.path) / "trials" / run.best.id, file), run.metric)
    return rows
