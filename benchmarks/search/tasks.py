"""The tasks: a model, and a seeded sample of public data that every contender splits in the same way."""

import csv
import json
import random
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.works import SMOL, existing

PYTHIA = "EleutherAI/pythia-70m"
SEEDS = 3  # for the comparison with TPE
Pairs = Callable[[dict[str, str]], Iterable[tuple[str, str]]]  # the prompts and completions in a file's row


def _columns(prompt: str, completion: str) -> Pairs:
    return lambda row: [(row[prompt], row[completion])]


def _calculations(row: dict[str, str]) -> list[tuple[str, str]]:
    """GSM8K's solutions mark each one, as in <<48/2=24>>."""
    return re.findall(r"<<([^=<>]+=)([^=<>]+)>>", row["answer"])


@dataclass(frozen=True)
class Task:
    model: str
    file: str  # inside --data
    pairs: Pairs
    train_rows: int
    eval_rows: int  # as many as the default hold-out takes from all the rows
    points: tuple[tuple[int, int, float], ...] = ()  # (epochs, rank, rate), in place of the whole grid
    against_tpe: bool = False
    dtype: str = "fp32"

    def settings(self, data: Path, folder: Path) -> dict[str, Any]:
        """Writes the sample into `folder`, one row for each prompt, and returns the keys that name it."""
        with existing(data / self.file).open(encoding="utf-8", newline="") as file:
            table = list(csv.DictReader(file) if self.file.endswith(".csv") else map(json.loads, file))
        completions = dict(pair for row in table for pair in self.pairs(row))
        pairs = random.Random(0).sample(list(completions.items()), self.eval_rows + self.train_rows)
        folder.mkdir(parents=True, exist_ok=True)
        for name, rows in (("eval", pairs[: self.eval_rows]), ("train", pairs[self.eval_rows :])):
            lines = [json.dumps({"prompt": f"{prompt}\n", "completion": reply}) for prompt, reply in rows]
            (folder / f"{name}.jsonl").write_text("\n".join(lines), encoding="utf-8")
        files = {f"data.{name}": str(folder / f"{name}.jsonl") for name in ("train", "eval")}
        return {"model.name": self.model, "model.dtype": self.dtype} | files


_BANKING = ("banking77/train.csv", _columns("text", "category"))
_ARITHMETIC = ("gsm8k/train.jsonl", _calculations)
_SMOL_POINTS = ((3, 16, 1e-3), (3, 64, 5e-4), (3, 64, 2e-3), (8, 64, 5e-4))
TASKS = {
    "banking77": Task(PYTHIA, *_BANKING, 640, 128, against_tpe=True),
    "e2e": Task(PYTHIA, "e2e/devset.csv", _columns("mr", "ref"), 300, 100, against_tpe=True),
    "arithmetic": Task(PYTHIA, *_ARITHMETIC, 512, 128, against_tpe=True),
    "banking77-large": Task(PYTHIA, *_BANKING, 3800, 200, ((1, 16, 1e-3), (3, 64, 5e-4), (3, 64, 1e-3))),
    "arithmetic-smol": Task(SMOL, *_ARITHMETIC, 512, 128, _SMOL_POINTS, dtype="bf16"),
}
