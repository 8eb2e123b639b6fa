"""A job's examples as its trials read them: preference pairs come with the starting model's scores."""

from collections.abc import Callable, Iterable

from workers.contract.protocol import WorkerJob
from workers.contract.schedule import Schedule
from workers.data.shards import Split, SplitReader
from workers.engine.ranks import Ranks
from workers.objectives.reference import ReferenceReader
from workers.spec import Spec
from workers.step.runner import StepRunner
from workers.storage import Folder
from workers.training.loop import positions_of


class JobData:
    def __init__(self, job: WorkerJob) -> None:
        kept = Folder(job.trials.parent.path, job.trials.fence) / "reference"

        def reader(split: Split, name: str) -> SplitReader:
            return (
                ReferenceReader(split, kept / name)
                if job.spec.task_definition.precomputes_reference
                else SplitReader(split)
            )

        self.train, self.eval = reader(job.train, "train"), reader(job.eval, "eval")

    def score_references(
        self,
        spec: Spec,
        until: int | None,
        ranks: Ranks,
        starting_model: Callable[[], StepRunner],
        note: Callable[[str], None],
    ) -> None:
        """Those that the run lacks, for this trial up to a step or to its end. Every rank must call this."""
        wanted = {self.eval: range(self.eval.rows), self.train: self._trained_on(spec, until)}
        lacking = {
            reader: reader.lacking(positions, ranks)
            for reader, positions in wanted.items()
            if isinstance(reader, ReferenceReader)
        }
        if count := sum(map(len, lacking.values())):
            if ranks.is_main:
                note(
                    f"Scoring {count:,} pair{'s' * (count > 1)} with the starting model, once for all trials."
                )
            runner = starting_model()
            for reader, positions in lacking.items():
                reader.score(runner, positions)

    def _trained_on(self, spec: Spec, until: int | None) -> Iterable[int]:
        rows = self.train.rows
        schedule = Schedule(spec.train, rows)
        if (steps := until or schedule.steps) >= schedule.epoch_steps:
            return range(rows)
        return (position for step in range(1, steps + 1) for position in positions_of(spec, rows, step))
