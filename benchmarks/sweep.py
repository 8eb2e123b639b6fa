"""Measures what a sweep costs beyond its training steps, and whether the worker's memory grows.

It runs `orchestrator run` on a tiny random model, with TPE and MLflow on SQLite. From the
project's root:

    python -m benchmarks.sweep
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
ROWS, PARTS = 100, 4


def write_job(folder: Path, trials: int, scheduler: str) -> None:
    words = ["<end>", *map(str, range(ROWS))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder / "model")
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(words), **SIZES))
    model.save_pretrained(folder / "model")
    rows = [f"{row} {row * 7 % ROWS} ,{row % 5} {row % 3}\n" for row in range(ROWS)]
    (folder / "rows.csv").write_text("prompt,completion\n" + "".join(rows))
    spec = {
        "model": {"name": "./model"},
        "data": {"train": "rows.csv", "eval_fraction": 0.2},
        "train": {"batch_size": 10, "epochs": 1},
        "sweep": {"trials": trials, "scheduler": scheduler},
        "eval": {"samples": 0},
    }
    (folder / "job.json").write_text(json.dumps(spec))


def worker_megabytes(driver: psutil.Process) -> float | None:
    with suppress(psutil.Error):
        for process in driver.children(recursive=True):
            if "".join(process.cmdline()[:1]).startswith("ray::RayTrainWorker"):
                return float(process.memory_info().rss / 1e6)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--scheduler", choices=["asha", "none"], default="asha")
    options = parser.parse_args()
    trials: int = options.trials

    with tempfile.TemporaryDirectory() as scratch:
        write_job(Path(scratch), trials, options.scheduler)
        run = Path(scratch, "runs/job")
        memory: list[list[float]] = [[] for _ in range(PARTS)]
        started = time.monotonic()
        command = [sys.executable, "-m", "orchestrator", "run", "job.json"]
        driver = subprocess.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL)
        watched = psutil.Process(driver.pid)
        while driver.poll() is None:
            ended = len(list(run.glob("trials/*/metrics.jsonl")))
            if 0 < ended < trials and (megabytes := worker_megabytes(watched)):
                memory[ended * PARTS // trials].append(megabytes)
            with suppress(subprocess.TimeoutExpired):
                driver.wait(0.5)
        wall = time.monotonic() - started
        if driver.returncode:
            sys.exit(driver.returncode)
        lines = [
            line for file in run.glob("trials/*/metrics.jsonl") for line in file.read_text().splitlines()
        ]
        training = sum(json.loads(line)["seconds"] for line in lines)
        events = sorted(file.stat().st_mtime for file in (run / "journal").iterdir())

    sweeping = events[-1] - events[0]
    print(f"{trials} trials, {len(lines)} steps, {training:.1f} s in training steps")
    print(f"the sweep          {sweeping:6.1f} s   overhead {(sweeping - training) / trials:.2f} s a trial")
    print(f"the whole command  {wall:6.1f} s   overhead {(wall - training) / trials:.2f} s a trial")
    medians = ", ".join(f"{statistics.median(part):.0f}" for part in memory if part)
    print(f"worker's resident memory in each quarter of the trials: {medians} MB")


if __name__ == "__main__":
    main()
