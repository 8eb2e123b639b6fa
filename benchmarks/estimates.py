"""Sets the estimates of `orchestrator check` beside what `orchestrator run` then takes.

From the project's root:

    python -m benchmarks.estimates --data FOLDER
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.processes import Peaks

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
WORKS: dict[str, dict[str, Any]] = {
    "e2e/devset.csv": {"columns": {"prompt": "mr", "completion": "ref"}, "max_rows": 256},
    "gsm8k/train.jsonl": {"max_rows": 96},
    "banking77/train.csv": {"columns": {"prompt": "text", "completion": "category"}, "max_rows": 512},
}


def compare(model: str, file: Path, data: dict[str, Any], folder: Path) -> str:
    spec = {
        "model": {"name": model},
        "data": data | {"train": str(file), "eval_fraction": 0.05},
        "eval": {"samples": 0},
    }
    (folder / "job.json").write_text(json.dumps(spec | {"output": "runs", "train": {"epochs": 1}}))
    program = [sys.executable, "-m", "orchestrator"]
    estimate = json.loads(subprocess.check_output([*program, "check", "job.json", "--json"], cwd=folder))
    seconds, memory = (estimate["estimate"][name] for name in ("training_seconds", "memory_bytes"))

    started = time.monotonic()
    driver = subprocess.Popen([*program, "run", "job.json"], cwd=folder, stdout=subprocess.DEVNULL)
    peaks = Peaks(driver.pid)
    while driver.poll() is None:
        peaks.look()
        with suppress(subprocess.TimeoutExpired):
            driver.wait(1)
    if driver.returncode:
        sys.exit(driver.returncode)
    wall, peak = time.monotonic() - started, peaks.largest()[1]
    (steps,) = folder.glob("runs/job/trials/*/metrics.jsonl")
    measured = sum(json.loads(line)["seconds"] for line in steps.read_text().splitlines())
    return (
        f"{model} on {file.parent.name}: steps {seconds:.0f} s estimated, {measured:.0f} s measured "
        f"({seconds / measured:.2f}×); memory {memory / 1e9:.2f} GB estimated, {peak / 1e9:.2f} GB measured "
        f"({memory / peak:.2f}×); the whole command {wall:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data sets")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    options = parser.parse_args()
    if missing := [name for name in options.works if not (options.data / name).is_file()]:
        parser.error(f"{options.data} lacks {missing[0]}")
    for name in options.works:
        for model in MODELS:
            with tempfile.TemporaryDirectory() as scratch:
                print(
                    compare(model, (options.data / name).absolute(), WORKS[name], Path(scratch)), flush=True
                )


if __name__ == "__main__":
    main()
