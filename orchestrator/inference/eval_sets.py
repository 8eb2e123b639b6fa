"""`eval`'s part for a run's `eval.sets`: the rows that the run scored, scored again for each model."""

import math
from dataclasses import replace

import pyarrow as pa

from orchestrator.inference.model_source import ModelSource
from orchestrator.reporting.leaderboard import set_overlap_lines
from orchestrator.reporting.progress import counter
from orchestrator.text import counted
from workers.contract.eval_sets import find_sets, read_summaries
from workers.data.shards import SplitReader
from workers.sections.eval_sets import SETS, loss_name
from workers.step.runner import StepRunner
from workers.storage import Folder
from workers.training.eval_sets import mean_loss, score_set


class SetScores:
    """`tables` has a table of rows for each loss and model, and `notes` says what was scored."""

    def __init__(self, source: ModelSource, is_wanted: bool, max_rows: int | None) -> None:
        self.tables: dict[str, dict[str, pa.Table]] = {}
        self.notes: list[str] = []
        self._readers: dict[str, SplitReader] = {}
        if not (is_wanted and source.origin and source.origin.spec.eval.sets):
            return
        run = Folder(source.origin.run.path)
        stored, summaries = find_sets(run), read_summaries(run)
        for name in source.origin.spec.eval.sets:
            if not (split := stored.get(name)):
                fix = "To score its file, name that with --data"
                self.notes.append(f"The rows of {SETS}.{name} are no longer in {run.path}. {fix}.")
                continue
            rows = min(split.rows, max_rows or split.rows)
            self._readers[name], self.tables[loss_name(name)] = SplitReader(replace(split, rows=rows)), {}
            self.notes.append(f"{loss_name(name)} is on {counted(rows, 'row')} of {SETS}.{name}.")
        self.notes += set_overlap_lines(summaries)

    def add(self, model: str, runner: StepRunner, longest: int) -> None:
        """Scores one model. `longest` is the length that the runner was planned for."""
        for name, reader in list(self._readers.items()):
            with counter(f"Scoring the {model} model on {name}", reader.rows) as advance:
                table = score_set(runner, reader, longest, advance)
            if math.isfinite(mean_loss(table)):
                self.tables[loss_name(name)][model] = table
            else:
                del self._readers[name], self.tables[loss_name(name)]
                self.notes.append(f"The {model} model's {loss_name(name)} is not finite, so it is left out.")
