"""Measures the default run and the default search against their references. From the project's root:

    python -m benchmarks.search --data DIR

Runs resume from --output. A contender that --results has already is not run again: delete its line to repeat
it. docs/performance.md has the method.
"""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import orchestrator as orc
from benchmarks.search.contenders import Bench, Measured
from benchmarks.search.report import Results, report
from benchmarks.search.tasks import SEEDS, TASKS

CONTENDERS = ("plain", "sweep", "grid", "first-release", "tpe")
TPE_COMPUTE = 3  # times that of the default search with the same seed


def read_results(file: Path) -> Results:
    lines = file.read_text().splitlines() if file.exists() else []
    return {
        (found.task, found.contender): found for found in (Measured(**json.loads(line)) for line in lines)
    }


def measure(bench: Bench, contenders: list[str], file: Path) -> None:
    def tpe(seed: int) -> Measured:
        return bench.tpe(seed, TPE_COMPUTE * read_results(file)[bench.name, f"sweep-seed{seed}"].epochs)

    seeds = range(SEEDS if bench.task.against_tpe else 1)
    runs = {"plain": bench.plain, "grid": bench.grid, "first-release": bench.first_release}
    runs |= {f"sweep-seed{seed}": partial(bench.sweep, seed) for seed in seeds}
    runs |= {f"tpe-seed{seed}": partial(tpe, seed) for seed in seeds if bench.task.against_tpe}
    for name, run in runs.items():
        is_asked_for = name in contenders or name.partition("-seed")[0] in contenders
        if is_asked_for and (bench.name, name) not in read_results(file):
            line = json.dumps(asdict(run()), separators=(",", ":"))
            with file.open("a") as results:
                print(line, file=results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="the public data; without it, the results are only printed")
    parser.add_argument("--output", type=Path, default=Path("runs/search"))
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, help=", ".join(CONTENDERS))
    parser.add_argument("--cpus", type=int, help="for the one worker; by default all")
    options = parser.parse_args()
    with orc.session() as session:
        for name in options.tasks if options.data else []:
            output = options.output.absolute() / name
            settings = TASKS[name].settings(options.data, output / "data")
            settings |= {"output": str(output), "eval.samples": 0, "train.keep_checkpoints": 1}
            settings |= {"compute.groups": 1, "compute.cpus_per_worker": options.cpus}
            measure(Bench(session, name, TASKS[name], settings), options.contenders, options.results)
    print(report(read_results(options.results)))


if __name__ == "__main__":
    main()
