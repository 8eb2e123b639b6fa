"""Times a three-trial DPO sweep against TRL, each as a whole command, and fails if the losses differ.

From the project's root:

    python -m benchmarks.dpo --data FOLDER
"""

import argparse
import json
import random
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import dpo_peer, peers, works
from benchmarks.contenders import Contender, OnStep
from benchmarks.dpo_peer import Pair
from benchmarks.peers import Setting
from benchmarks.tune import timed
from benchmarks.works import SMOL, Work
from workers.data.example import Example
from workers.data.sources import find_sources
from workers.data.tokenize.encode import Encoder, Kept
from workers.model.pretrained import load_tokenizer

BETAS, BATCH_SIZE, EVAL_ROWS, LR = [0.05, 0.1, 0.3], 8, 8, 5e-5
_TRIED = [Setting(1), Setting(2), Setting(4), Setting(4, checkpointing=True)]
_TOLERANCE = 1e-3


def shortest_pairs(file: Path, count: int) -> list[tuple[str, Example]]:
    """Returns each pair's line and its tokens, in a seeded order."""
    settings = {"task": "dpo", "data.train": str(works.existing(file)), "data.bad_rows": "skip"}
    spec = works.make_spec(SMOL, "-", settings)
    (source,) = find_sources(spec.data, spec.dataset_type)
    encoder = Encoder(load_tokenizer(spec.model), spec.data, None, spec.dataset_type)
    encoded = [(record.text.strip(), encoder.encode(source, record)) for record in source.records()]
    kept = [(line, row.example) for line, row in encoded if isinstance(row, Kept)]
    return random.Random(0).sample(sorted(kept, key=lambda pair: len(pair[1]))[:count], count)


def as_pair(example: Example) -> Pair:
    chosen, rejected = (side.ids[side.reply_start :].tolist() for side in example.sequences)
    prompt = example.sequences[0].ids[: example.sequences[0].reply_start].tolist()
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def trl_steps(work: Work, setting: Setting, on_step: OnStep) -> None:
    from transformers import TrainerCallback, logging

    logging.set_verbosity_error()

    class Callback(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            on_step(0)

    with tempfile.TemporaryDirectory() as scratch:
        model, pairs = peers.adapted(work.model, False), list(map(as_pair, work.examples))
        options = {"output_dir": scratch, "precompute_ref_log_probs": True}
        trainer = dpo_peer.trl_trainer(model, pairs, [], work.batch_size, setting, **options)
        trainer.add_callback(Callback())
        trainer.train()


def best_setting(examples: list[Example]) -> Setting:
    """Finds TRL's fastest setting. Each takes a step to warm up, and is timed on the next."""
    work, seconds = Work(SMOL, examples[:8], 4, False), {}
    for setting in _TRIED:
        with Contender(trl_steps, work, setting) as contender:
            contender.step()
        seconds[setting] = contender.steps[-1].seconds
        print(
            f"  {setting!s:<28}{sum(map(len, work.batch(1))) / seconds[setting]:>9,.0f} tokens/s", flush=True
        )
    return min(seconds, key=lambda setting: seconds[setting])


def write_task(folder: Path, data: Path, steps: int) -> None:
    pairs = shortest_pairs(data / "preferences/pairs.jsonl", steps * BATCH_SIZE + EVAL_ROWS)
    splits = {"train": pairs[EVAL_ROWS:], "eval": pairs[:EVAL_ROWS]}
    for name, content in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{line}\n" for line, _ in content), encoding="utf-8")
    train = {
        "batch_size": BATCH_SIZE,
        "lr": LR,
        "schedule": "constant",
        "warmup_ratio": 0,
        "epochs": 1,
        "eval_every": "epoch",
    }
    spec = {
        "task": "dpo",
        "model": {"name": SMOL},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl", "shuffle": False},
        "train": train,
        "sweep": {"search": "grid", "scheduler": "none", "space": {"objective.beta": BETAS}},
        "eval": {"samples": 0},
        "compute": {"device": "cpu"},
    }
    (folder / "job.json").write_text(json.dumps(spec))
    examples = [example for _, example in splits["train"]]
    print(f"{len(examples)} pairs of {sum(map(len, examples)):,} tokens. Trying TRL's settings:", flush=True)
    task = {"model": SMOL, "batch_size": BATCH_SIZE, "lr": LR, "betas": BETAS}
    task |= {name: [as_pair(example) for _, example in content] for name, content in splits.items()}
    (folder / "task.json").write_text(json.dumps(task | {"setting": asdict(best_setting(examples))}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of public data sets")
    parser.add_argument("--steps", type=int, default=4, help="of each trial")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_task(folder, options.data, options.steps)
        own = timed(folder, "orchestrator", "run", folder / "job.json", f"output={folder}/runs")
        print(f"ours {own:>6.0f} s", flush=True)
        theirs = timed(folder, "benchmarks.dpo_peer", folder)
        print(f"TRL  {theirs:>6.0f} s   {theirs / own:.2f}× ours")
        losses = json.loads((folder / "losses.json").read_text())
        for trial in json.loads((folder / "runs/job/result.json").read_text())["trials"]:
            beta = str(trial["params"]["objective.beta"])
            print(f"β = {beta:<5} held-out loss {trial['eval_loss']:.5f}, and {losses[beta]:.5f} for TRL")
            if not abs(losses[beta] / trial["eval_loss"] - 1) <= _TOLERANCE:
                raise SystemExit("The held-out losses differ.")


if __name__ == "__main__":
    main()
