"""Measures whether cost grows as the job does: many files, long chats, and the wait for `check`'s progress.

From the project's root:

    python -m benchmarks.size
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import orchestrator
from benchmarks.prepare import write_rows

_ROWS_IN_A_FILE = 3
_TURNS = (10, 100)
_PARTS = ("files", "turns", "check")


def job(model: str, train: Path, output: Path, **data: Any) -> dict[str, Any]:
    return {"output": str(output), "model": {"name": model}, "data": {"train": str(train), **data}}


def compare(names: list[str], works: list[Callable[[], float]], rounds: int) -> None:
    """Runs two works in turns, after a round that warms them up. Each returns its seconds."""
    timed = [[work() for work in works] for _ in range(rounds + 1)][1:]
    for name, seconds in zip(names, zip(*timed, strict=True), strict=True):
        print(f"{name:<40}{statistics.median(seconds):>8.2f} s")
    print(f"{'Ratio within a round':<40}{statistics.median(large / small for small, large in timed):>8.2f}×")


def files(model: str, scratch: Path, options: argparse.Namespace) -> None:
    """Times listing, opening, fingerprinting and preparing, on a cluster that is up already."""
    from orchestrator.cluster import connection as cluster
    from orchestrator.dataprep.cache import ShardCache
    from orchestrator.dataprep.inputs import open_inputs
    from orchestrator.dataprep.pipeline import prepare
    from orchestrator.dataprep.unchanged import unchanged
    from orchestrator.driver.request import make_requests
    from orchestrator.process import diverted_output
    from orchestrator.run_folder.fingerprint import data_digests
    from workers.secrets import WorkerEnv

    rows, attempts = options.files * _ROWS_IN_A_FILE, count()
    write_rows(whole := scratch / "whole.csv", rows)
    header, *lines = whole.read_text().splitlines(keepends=True)
    (parts := scratch / "parts").mkdir()
    for first in range(0, rows, _ROWS_IN_A_FILE):
        (parts / f"{first:08d}.csv").write_text("".join([header, *lines[first : first + _ROWS_IN_A_FILE]]))
    encoder = open_inputs(orchestrator.load_spec(job(model, whole, scratch))).encoder

    def timed(train: Path) -> float:
        started = time.monotonic()
        (request,) = make_requests([orchestrator.load_spec(job(model, train, scratch / "runs"))])
        spec, sources = request.spec, request.sources
        cache = ShardCache(spec.output, str(next(attempts)))
        reading = unchanged(sources, request.contents, partial(data_digests, spec, sources))
        with diverted_output(scratch / "ray.log"):
            summary = prepare(spec.data, encoder, sources, cache, WorkerEnv(), reading=reading).summary
        if summary.train_rows + summary.eval_rows != rows:
            raise SystemExit(f"Only {summary.train_rows + summary.eval_rows:,} of {rows:,} rows were kept.")
        return time.monotonic() - started

    with cluster.connect("local"):
        names = [f"{rows:,} rows in one file", f"The same rows in {options.files:,} files"]
        compare(names, [partial(timed, whole), partial(timed, parts)], options.rounds)


def turns(model: str, scratch: Path, options: argparse.Namespace) -> None:
    """Times reading, tokenizing and indexing as many short chats as long ones, on one core."""
    from orchestrator.dataprep.inputs import open_inputs
    from orchestrator.dataprep.rows import encode_records, index_entry, read_sources
    from workers.data.sources import find_sources

    def work(length: int) -> Callable[[], float]:
        with (file := scratch / f"{length}.jsonl").open("w") as stream:
            for chat in range(options.chats):
                messages = []
                for turn in range(length):
                    messages.append({"role": "user", "content": f"Where is parcel {turn} of order {chat}?"})
                    messages.append({"role": "assistant", "content": f"It left depot {turn % 7} today."})
                print(json.dumps({"messages": messages}), file=stream)
        spec = orchestrator.load_spec(job(model, file, scratch, max_length=8192, overlong="error"))
        encoder, sources = open_inputs(spec).encoder, find_sources(spec.data)

        def timed() -> float:
            started = time.monotonic()
            for keyed, result in encode_records(encoder, sources, read_sources(spec.data, sources)):
                index_entry(keyed, result)
            return time.monotonic() - started

        return timed

    names = [f"{options.chats:,} chats of {length} turns" for length in _TURNS]
    compare(names, [work(length) for length in _TURNS], options.rounds)


def check(model: str, scratch: Path, options: argparse.Namespace) -> None:
    """Runs the command once, with its standard error in a pipe, and notes when each line comes."""
    write_rows(file := scratch / "rows.csv", options.rows)
    (spec := scratch / "job.json").write_text(json.dumps(job(model, file, scratch / "runs")))
    command = [sys.executable, "-m", "orchestrator", "check", "--json", str(spec)]
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stderr
        lines = [(time.monotonic() - started, line) for line in process.stderr]
        report = process.stdout.read()
    seconds, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.returncode or json.loads(report)["data"]["rows_read"] != options.rows:
        raise SystemExit("".join(["check failed:\n", *(line for _, line in lines)]))
    shown = [at for at, line in lines if "] Check" in line]
    counts = [at for at, line in lines if "] Checked" in line]
    figures = {
        "Until the first line of progress": min(shown, default=seconds),
        "Until the first count of rows": min(counts, default=seconds),
        "The longest silence": max(end - start for start, end in pairwise([0, *shown, seconds])),
        f"check on {options.rows:,} rows": seconds,
        "Its CPU time": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
    }
    for name, figure in figures.items():
        print(f"{name:<40}{figure:>8.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=_PARTS)
    parser.add_argument("--files", type=int, default=1000, help=f"of {_ROWS_IN_A_FILE} rows each")
    parser.add_argument("--chats", type=int, default=200)
    parser.add_argument("--rows", type=int, default=500_000, help="that check reads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    options = parser.parse_args()
    for name, part in zip(_PARTS, (files, turns, check), strict=True):
        if options.only in (None, name):
            with tempfile.TemporaryDirectory() as scratch:
                part(options.model, Path(scratch), options)
            print(flush=True)


if __name__ == "__main__":
    main()
