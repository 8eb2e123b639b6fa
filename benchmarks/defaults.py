"""Compares the default rate and length with the first release's, beyond supervised LoRA. From the root:

    python -m benchmarks.defaults --data DIR

Runs resume from --output.
"""

import argparse
import runpy
from pathlib import Path

import orchestrator as orc
from benchmarks.search.tasks import PYTHIA, TASKS
from benchmarks.works import existing
from orchestrator.reporting.formatting import scores_line
from orchestrator.run_folder.result import scores_of
from workers.sections import Params

CONFIGS = Path(__file__).parents[1] / "configs"
FIRST_RATES = {"dpo": 2e-5, "grpo": 2e-5, "pretrain": 2e-4, "new-model": 1e-3, "full": 2e-4, "vision": 2e-4}


def job(case: str, data: Path, output: Path) -> tuple[Path | Params, Params]:
    """Returns a spec, and overrides that leave it no setting of `train` but the batch size."""
    plays = {"data.train": existing(data / "shakespeare/input.txt"), "data.max_rows": 600}
    if case in ("dpo", "grpo"):
        return CONFIGS / f"objectives/{case}.yaml", {"train": {"batch_size": 4}}
    if case == "pretrain":
        return {"task": "pretrain"}, plays | {"model.name": PYTHIA, "data.max_length": 128}
    if case == "new-model":
        return CONFIGS / "objectives/pretrain.yaml", plays | {"model.tokenizer": PYTHIA, "train": {}}
    if case == "full":
        return {"lora": None}, TASKS["banking77"].settings(data, output / "banking77")
    if not (rows := output / "rendered/rows.jsonl").exists():
        rows.parent.mkdir(parents=True, exist_ok=True)
        runpy.run_path(str(CONFIGS / "vision/render.py"))["write"](rows.parent)
    few = {"data.train": rows, "data.max_rows": 20, "eval.metrics": []}
    return CONFIGS / "vision/extract.yaml", few | {"train": {"batch_size": 4}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/defaults"))
    parser.add_argument("--cases", nargs="+", choices=list(FIRST_RATES), default=list(FIRST_RATES))
    parser.add_argument("--cpus", type=int, help="for the one worker; by default all")
    options = parser.parse_args()
    with orc.session() as session:
        for case in options.cases:
            spec, settings = job(case, options.data, options.output.absolute())
            settings |= {"output": options.output, "eval.samples": 0, "compute.cpus_per_worker": options.cpus}
            first = {"train.lr": FIRST_RATES[case], "train.epochs": 1, "train.eval_every": None}
            for name, defaults in (("first release", first), ("now", {})):
                run = session.run(orc.load_spec(spec, settings | defaults | {"name": f"{case}, {name}"}))
                assert run.best
                trained = f"{run.best.steps} steps at {run.best.lr:g}"
                print(f"{run.name}: {trained}, {scores_line(scores_of(run.best))}", flush=True)


if __name__ == "__main__":
    main()
