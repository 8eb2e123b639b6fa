"""Measures how the time and memory of preparing data grow with the number of rows.

Each size gets a fresh process and a fresh cluster. From the project's root:

    python -m benchmarks.prepare
"""

import argparse
import csv
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.processes import Peaks

_WORDS = [
    "card",
    "lost",
    "my",
    "is",
    "the",
    "transfer",
    "late",
    "why",
    "fee",
    "refund",
    "how",
    "change",
    "pin",
]


def write_rows(file: Path, count: int) -> None:
    draw = random.Random(0)
    with file.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["prompt", "completion"])
        writer.writerows(
            [f"{' '.join(draw.choices(_WORDS, k=8))} {row}?", draw.choice(_WORDS)] for row in range(count)
        )


def timed_preparation(model: str, file: Path, output: Path) -> None:
    import orchestrator
    from orchestrator.cluster import connection as cluster
    from orchestrator.dataprep.cache import ShardCache, fingerprint
    from orchestrator.dataprep.inputs import open_inputs
    from orchestrator.dataprep.pipeline import prepare
    from orchestrator.process import diverted_output
    from orchestrator.run_folder.fingerprint import content_digests
    from workers.data.sources import find_sources
    from workers.secrets import WorkerEnv

    spec = orchestrator.load_spec({"output": output, "model": {"name": model}, "data": {"train": file}})
    inputs, sources = open_inputs(spec), find_sources(spec.data)
    cache = ShardCache(
        spec.output, fingerprint(spec, content_digests(spec, sources), inputs.tokenizer, inputs.encoder.limit)
    )
    with diverted_output(output / "ray.log"), cluster.connect("local"):
        started = time.monotonic()
        summary = prepare(spec.data, inputs.encoder, sources, cache, WorkerEnv()).summary
        (output / "result").write_text(
            f"{time.monotonic() - started} {summary.train_rows + summary.eval_rows}"
        )


def measure(model: str, file: Path, rows: int) -> tuple[float, float]:
    """Returns the seconds, and the peak resident megabytes of the largest process."""
    with tempfile.TemporaryDirectory() as output:
        driver = multiprocessing.get_context("spawn").Process(
            target=timed_preparation, args=(model, file, Path(output))
        )
        driver.start()
        peaks = Peaks(driver.pid)
        while driver.exitcode is None:
            peaks.look()
            driver.join(1)
        if driver.exitcode:
            raise SystemExit(driver.exitcode)
        seconds, kept = map(float, Path(output, "result").read_text().split())
    if kept != rows:
        raise SystemExit(f"Only {kept:,.0f} of {rows:,} rows were kept.")
    name, size = peaks.largest()
    print(f"{rows:>10,} rows{seconds:>8.1f} s{size / 1e6:>8,.0f} MB  {name}", flush=True)
    return seconds, size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000, help="compared with a tenth as many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="whose tokenizer renders the rows")
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        files = {rows: Path(scratch, f"{rows}.csv") for rows in (options.rows // 10, options.rows)}
        for rows, file in files.items():
            write_rows(file, rows)
        for _ in range(options.rounds):
            few, many = (measure(options.model, file, rows) for rows, file in files.items())
            ratios.append((many[0] / few[0], many[1] / few[1]))
    seconds, memory = (statistics.median(column) for column in zip(*ratios, strict=True))
    print(f"Ten times the rows take {seconds:.2f}× the time and {memory:.2f}× the memory.")


if __name__ == "__main__":
    main()
