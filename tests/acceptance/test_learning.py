"""The examples in configs/objectives really learn."""

import json
from pathlib import Path

import numpy as np
import pytest

import orchestrator as orc
from orchestrator.dataprep.cache import ShardCache
from workers.data.shards import SplitReader

pytestmark = pytest.mark.timeout(3600)

EXAMPLES = Path(__file__).parents[2] / "configs/objectives"


def run(name, folder, overrides=None):
    return orc.run(orc.load_spec(EXAMPLES / f"{name}.yaml", {"output": folder} | (overrides or {})))


def predicted_tokens(split):
    return np.concatenate(
        [block.sequences[0].ids[1:] for block in SplitReader(split).take(range(split.rows))]
    )


def test_a_new_model_beats_a_unigram_model_on_shakespeare(public, tmp_path):
    plays = public / "shakespeare/input.txt"
    spec = tmp_path / "tokenizer.yaml"
    spec.write_text(
        (EXAMPLES / spec.name).read_text().replace("data: input.txt", f"data: {json.dumps(str(plays))}")
    )
    tokenizer = orc.train_tokenizer(spec)
    done = run("pretrain", tmp_path, {"data.train": plays, "model.tokenizer": tokenizer.path})
    data = ShardCache(str(tmp_path), done.data.fingerprint).find()
    counts = np.bincount(predicted_tokens(data.train), minlength=tokenizer.vocab_size) + 1
    unigram = -np.log(counts / counts.sum())[predicted_tokens(data.eval)].mean()
    print(f"From {done.base.eval_loss:.4f} to {done.best.eval_loss:.4f}. A unigram model has {unigram:.4f}.")
    assert done.best.eval_loss < unigram < done.base.eval_loss and done.generate("ROMEO:").strip()


def test_dpo_raises_held_out_accuracy_on_public_pairs(public, tmp_path):
    data = {"train": public / "preferences/pairs.jsonl", "max_length": 400, "eval_fraction": 0.4}
    done = run("dpo", tmp_path, {"data": data, "train.lr": 1e-4, "train.epochs": 1})
    print(done.data, done, sep="\n")
    assert orc.evaluate(done).scores["reward_accuracy"].change.low > 0


def test_grpo_raises_the_held_out_reward_on_three_seeds(tmp_path):
    done = run("grpo", tmp_path, {"sweep": {"space": {"train.seed": [0, 1, 2]}, "scheduler": "none"}})
    print(done)
    assert len(done.trials) == 3
    for trial in done.trials:
        assert all(trial.metrics[name] > before for name, before in done.base.metrics.items())


def test_the_hybrid_loss_raises_the_table_score(tmp_path):
    print(done := run("tables", tmp_path))
    assert done.best.metrics["table"] > done.base.metrics["table"]
