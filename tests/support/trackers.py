"""What TensorBoard and W&B have of a run, as their own readers give it."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def tensorboard_scalars(folder):
    """Each tag's steps and values, in the order in which they were written."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@dataclass
class OfflineRun:
    """The records of all the files of one W&B run."""

    records: list = field(default_factory=list)

    def all(self, kind):
        return [record[kind] for record in self.records if kind in record]

    @property
    def info(self):
        return self.all("run")[-1]

    @property
    def summary(self):
        return {key: value for each in self.all("summary") for key, value in each.get("update", {}).items()}

    def scalars(self, name):
        rows = (history["item"] for history in self.all("history"))
        return [(row["train/global_step"], row[name]) for row in rows if name in row]


def wandb_files(folder):
    return sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime)


def wandb_runs(folder):
    """The offline runs in a folder, by their ids."""
    runs = {}
    for file in wandb_files(folder):
        command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", file]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        runs.setdefault(file.stem.removeprefix("run-"), OfflineRun()).records += map(json.loads, lines)
    return runs
