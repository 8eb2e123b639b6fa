"""Times `generate --output` against row by row, and measures its peak memory at N and 10 N rows.

Both times are of one process, on the same N rows, and include loading the model. From the project's root:

    python -m benchmarks.answers runs/quickstart configs/reminders.csv
    python -m benchmarks.answers runs/banking77 banking77/train.csv --column text
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import orchestrator as orc
from benchmarks.processes import Peaks
from orchestrator.cli.common import quiet_hub
from orchestrator.text import size
from workers.data.readers import read


def distinct_prompts(file: str, column: str | None, count: int) -> list[str]:
    """Numbers the repeats of a short file, since a batch computes equal prompts only once."""
    rows = (record.parse() for record in read(file))
    texts = list(dict.fromkeys(str(row[column or next(iter(row))]) for row in rows))
    random.Random(0).shuffle(texts)
    numbered = enumerate(islice(cycle(texts), count))
    return [text if at < len(texts) else f"{at}. {text}" for at, text in numbered]


def write_prompts(path: Path, prompts: list[str]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "prompt"), *enumerate(prompts)])
    return path


def peak_bytes(run: str, file: Path) -> int:
    command = ["generate", run, "--file", str(file), "--output", str(file.with_suffix(".out.csv"))]
    with subprocess.Popen(
        [sys.executable, "-m", "orchestrator", *command], stdout=subprocess.DEVNULL
    ) as process:
        peaks = Peaks(process.pid)
        while process.poll() is None:
            peaks.look()
            time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return peaks.largest()[1]


def compare_speed(run: str, file: Path, prompts: list[str]) -> None:
    orc.open_model(run).generate(prompts[0])  # so that neither pays for the imports or the first read
    started = time.perf_counter()
    report = orc.generate_file(run, file, file.with_suffix(".jsonl"))
    in_batches = time.perf_counter() - started

    started = time.perf_counter()
    model = orc.open_model(run)
    alone = [model.generate(prompt) for prompt in prompts]
    row_by_row = time.perf_counter() - started

    batched = [record.parse()[report.answer_column] for record in read(report.path)]
    same = sum(first == second for first, second in zip(alone, batched, strict=True))
    print(
        f"{len(prompts):,} rows take {in_batches:.1f} s in batches and {row_by_row:.1f} s row by row:",
        end=" ",
    )
    print(f"{row_by_row / in_batches:.1f}× as fast. {same:,} answers are the same.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("file", help="whose prompts are used")
    parser.add_argument("--column", help="that has them; by default, the first")
    parser.add_argument("--rows", type=int, default=128, help="N")
    parser.add_argument("--only", choices=("memory", "speed"))
    options = parser.parse_args()
    quiet_hub()
    prompts = distinct_prompts(options.file, options.column, 10 * options.rows)
    with tempfile.TemporaryDirectory() as folder:
        few = write_prompts(Path(folder, "few.csv"), prompts[: options.rows])
        if options.only != "speed":
            many = write_prompts(Path(folder, "many.csv"), prompts)
            low, high = peak_bytes(options.run, few), peak_bytes(options.run, many)
            print(f"Peak memory is {size(low)} at {options.rows:,} rows and {size(high)}", end=" ")
            print(f"at {len(prompts):,}: {high / low:.2f}×.", flush=True)
        if options.only != "memory":
            compare_speed(options.run, few, prompts[: options.rows])


if __name__ == "__main__":
    main()
