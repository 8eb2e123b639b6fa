"""The settings of each contender, and the measurement of its run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orchestrator as orc
from benchmarks.search.tasks import Task
from orchestrator.dataprep.cache import ShardCache
from orchestrator.run_folder.journal import Journal
from workers.contract.checkpoint import SCORED_ROWS
from workers.data.shards import SplitReader, read_table
from workers.sections import LOSS, Params
from workers.storage import Folder

GRID: Params = {
    "train.epochs": [1, 3, 8],
    "lora.r": [4, 16, 64],
    "train.lr": [1.25e-4, 2.5e-4, 5e-4, 1e-3, 2e-3],
}
_COSINE = {"train.schedule": "cosine", "train.eval_every": None}  # scored at each quarter
_FIRST_RELEASE = _COSINE | {"train.epochs": 1, "sweep": {"search": "tpe"}}


@dataclass(frozen=True)
class Measured:
    """A line of the results file. Compute is in epochs: tokens trained on or scored, over one epoch's."""

    task: str
    contender: str
    loss: float
    epochs: float
    evaluation_epochs: float  # of those
    wall_epochs: float  # the time with workers, over the time of one epoch's steps
    winner: Params
    trials: list[list[Any]]  # of each: rank, learning rate, steps, loss
    nll: list[float]  # the winner's, on each held-out row
    tokens: list[int]


@dataclass(frozen=True)
class Bench:
    session: orc.Session
    name: str
    task: Task
    settings: Params  # that every contender shares

    def plain(self) -> Measured:
        return self._run("plain", {})

    def first_release(self) -> Measured:
        return self._run("first-release", _FIRST_RELEASE)

    def sweep(self, seed: int) -> Measured:
        return self._run(f"sweep-seed{seed}", {"sweep": {}, "train.seed": seed})

    def grid(self) -> Measured:
        """Runs the grid, or extends one run by each of the task's points."""
        settings = _COSINE | {"sweep.search": "grid", "sweep.scheduler": "none"}
        points = [dict(zip(GRID, ([value] for value in point), strict=True)) for point in self.task.points]
        return [self._run("grid", settings | {"sweep.space": space}) for space in points or [GRID]][-1]

    def tpe(self, seed: int, epochs: float) -> Measured:
        """Adds trials until it has had this much compute. The trial that crosses the line still counts."""
        settings = _COSINE | {"sweep.space": GRID, "train.seed": seed}
        for trials in range(3, 46):
            measured = self._run(f"tpe-seed{seed}", settings | {"sweep.trials": trials})
            if measured.epochs >= epochs:
                break
        return measured

    def _run(self, contender: str, settings: Params) -> Measured:
        spec = orc.load_spec({}, self.settings | settings | {"name": contender})
        run = self.session.run(spec)
        data = ShardCache(spec.output, run.data.fingerprint).find()
        assert data and run.best and run.best.eval_loss and run.best.path
        readers = (SplitReader(split) for split in (data.train, data.eval))
        epoch, held_out = (sum(map(len, reader.take(range(reader.rows)))) for reader in readers)
        records = [record for trial in Journal(Folder(run.path)).trials.values() for record in trial.history]
        # A step that one trial took over from another has the same time, and was trained once.
        steps = {(record["step"], record["seconds"]): record for record in records}.values()
        trained = sum(record["tokens"] for record in steps) / epoch
        scored = (1 + sum(LOSS in record for record in steps)) * held_out / epoch
        seconds = json.loads(Path(run.path, "clock.json").read_text())["seconds"]
        rows = read_table(Folder(run.best.path).parent, SCORED_ROWS)
        ranks = {trial.id: trial.params.get("lora.r", spec.lora and spec.lora.r) for trial in run.trials}
        return Measured(
            task=self.name,
            contender=contender,
            loss=run.best.eval_loss,
            epochs=round(trained + scored, 2),
            evaluation_epochs=round(scored, 2),
            wall_epochs=round(seconds * trained / sum(record["seconds"] for record in steps), 2),
            winner={"r": ranks[run.best.id], "lr": run.best.lr, "steps": run.best.steps},
            trials=[[ranks[t.id], t.lr, t.steps, t.eval_loss and round(t.eval_loss, 4)] for t in run.trials],
            nll=[round(nll, 4) for nll in rows["nll"].to_pylist()],
            tokens=rows["tokens"].to_pylist(),
        )
