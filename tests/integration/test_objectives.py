"""Each objective from its files to a model in use, on one warm session."""

import math
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

import orchestrator as orc
from tests.integration.replay import alone, assert_mirrored, metrics
from tests.support import local, plain_vision, tasks, tiny_vision
from tests.support.commands import eventually, everything_is_free
from tests.support.finished import card_output
from tests.support.tiny import WORDS, write_jsonl

pytestmark = pytest.mark.acceptance


@pytest.fixture(scope="module")
def session(cluster):
    with orc.session() as session:
        yield session
    assert eventually(everything_is_free)


@pytest.fixture
def spec(tiny, tmp_path):
    def spec(name, rows, overrides):
        tree = {"name": name, "output": tmp_path / "runs", "model": {"name": tiny()}}
        tree["data"] = {"train": write_jsonl(tmp_path / f"{name}.jsonl", rows), "eval_fraction": 0.3}
        tree |= {"compute": {"cpus_per_worker": 1}, "eval": {"generation": {"max_new_tokens": 7}}}
        return orc.load_spec(tree, {"train": {"batch_size": 4, "lr": 0.01, "epochs": 1}} | overrides)

    return spec


def assert_eval_agrees(run):
    """From the shards, and from the files once those are gone."""
    for _ in range(2):
        scores = orc.evaluate(run).scores
        for name in scores.keys() - {"perplexity"}:
            for found, holder in ((scores[name].tuned, run.best), (scores[name].base, run.base)):
                assert found.value == pytest.approx(holder.metrics.get(name, holder.eval_loss), abs=2e-5)
        shutil.rmtree(Path(run.path).parent / ".shards", ignore_errors=True)
    return scores


def test_a_tokenizer_a_new_model_and_the_jobs_that_start_from_it(session, spec, tmp_path, capsys):
    rows = [{"text": f"{index} " + " ".join((WORDS * 2)[index % 11 :][:9])} for index in range(60)]
    orc.train_tokenizer(
        write_jsonl(tmp_path / "text.jsonl", rows), output=tmp_path / "own", vocab_size=300, type="bpe"
    )
    model = {"tokenizer": tmp_path / "own", "init": {"architecture": "llama", "config": tasks.SIZES}}
    run = session.run(spec("new", rows, tasks.PRETRAIN | {"model": model, "train.epochs": 3}))
    assert run.base.eval_loss == pytest.approx(math.log(300), rel=0.02) and run.best.eval_loss < 4
    assert run.best.steps == 3 * math.ceil(run.data.train_blocks / 4) and orc.open_run(run.path) == run

    shutil.rmtree(tmp_path / "own")
    following = session.run(spec("more", rows, tasks.PRETRAIN | {"model.name": run.path}))
    assert following.base.eval_loss == pytest.approx(run.best.eval_loss, rel=1e-5)
    last = session.run(spec("last", rows, tasks.PRETRAIN | {"model": {"adapter": following.path}}))
    assert last.start.eval_loss == pytest.approx(following.best.eval_loss, rel=1e-5)
    assert last.base.eval_loss == pytest.approx(run.best.eval_loss, rel=1e-5)

    assert list(assert_eval_agrees(run)) == ["eval_loss", "perplexity"]
    assert orc.benchmark(run, only="perplexity").loss == pytest.approx(run.best.eval_loss, rel=1e-5)
    card = Path(orc.export(run, tmp_path / "out").path, "README.md").read_text()
    assert "a new llama model" in card
    assert card_output(card.replace('"."', repr(str(tmp_path / "out"))), capsys) == run.generate("Hello")


def test_a_sweep_over_beta(session, spec, tmp_path):
    rows = [{"prompt": f"{index} cat", "chosen": "yes", "rejected": f"no {index}"} for index in range(24)]
    sweep = {"space": {"objective.beta": [0.05, 0.5]}, "scheduler": "none"}
    run = session.run(swept := spec("pairs", rows, {"task": "dpo", "sweep": sweep}))
    assert (run.metric, run.base.metrics["reward_accuracy"], run.best.metrics["reward_accuracy"]) == (
        "reward_accuracy",
        0.5,
        1,
    )
    assert [trial.gap.tied for trial in run.trials if trial != run.best] == [True]
    assert [len(list(Path(run.path, "reference", name).iterdir())) for name in ("train", "eval")] == [1, 1]
    for trial in run.trials:
        history, _ = alone(swept, trial.params, tmp_path / trial.id / "trials", trial.steps)
        tasks.assert_same_training(metrics(run, trial), history)
    logged = MlflowClient(f"sqlite:///{swept.output}/mlflow.db").get_run(run.best.mlflow_run_id).data.metrics
    assert {
        "train_reward_margin",
        "train_reward_accuracy",
        "reward_margin",
        "reward_accuracy",
    } <= logged.keys()
    assert "reward_accuracy" in run.report().read_text() and run.samples[0].reference == "yes"

    assert "perplexity" not in assert_eval_agrees(run)
    plain = write_jsonl(tmp_path / "plain.jsonl", local.EVAL_ROWS)
    with pytest.raises(orc.InputError, match="add task=sft"):
        orc.evaluate(run, data=plain)
    assert "perplexity" in orc.evaluate(run, data=plain, overrides={"task": "sft"}).scores
    assert orc.benchmark(run, only="perplexity").data.tokens == 2 * run.data.eval_rows


def test_rewards_that_see_the_rows_other_columns(session, spec, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def reward(completions, letter):\n    return list(map(str.count, completions, letter))"
    )
    rows = [{"prompt": f"{index} cat", "letter": "e"} for index in range(24)]
    rewards = {"objective.rewards": [{"function": f"{tmp_path}/rewards.py:reward"}], "train.epochs": 4}
    run = session.run(job := spec("letters", rows, tasks.GRPO | rewards))
    assert run.best.metrics["reward"] > run.base.metrics["reward"] and "eval loss" not in repr(run)
    tasks.assert_same_training(metrics(run, run.best), alone(job, {}, tmp_path / "alone", run.best.steps)[0])
    assert list(assert_eval_agrees(run)) == ["reward"]

    with pytest.raises(orc.OrchestratorError, match=r"reward failed on odd\.jsonl line 25 "):
        session.run(spec("odd", [*rows, {"prompt": "dog"}], tasks.GRPO | rewards))

    (tmp_path / "rewards.py").rename(tmp_path / "moved.py")
    assert orc.benchmark(run, length=8).perplexity is None
    moved = {"objective.rewards": [{"function": f"{tmp_path}/moved.py:reward"}]}
    assert orc.evaluate(run, overrides=moved).scores["reward"].tuned.value == run.best.metrics["reward"]


def test_images_from_a_joined_model_to_a_sweep_on_it(session, spec, seeing, tmp_path):
    rows = tiny_vision.coloured(20)
    for index, row in enumerate(rows):
        plain_vision.pictures(row)[0].save(tmp_path / f"{index}.png")
        row["image"] = str(tmp_path / f"{index}.png") if index % 2 else f"{index}.png"
    rows += [row | {"image": None} for row in local.TRAIN_ROWS]
    broken = [*rows, rows[0] | {"image": "gone.png"}]
    with pytest.raises(orc.InputError, match=r"line 28: the image gone\.png does not exist"):
        session.run(spec("broken", broken, {"model.name": seeing()}))

    first = session.run(
        spec("joined", broken, {"vision.encoder": seeing("siglip"), "lora": None, "data.bad_rows": "skip"})
    )
    assert first.data.dropped == {"image": 1} and first.best.eval_loss < first.base.eval_loss
    sweep = {"search": "grid", "scheduler": "none", "space": {"lora.r": [2, 4]}}
    job = spec("adapted", rows, {"model.name": first.path, "sweep": sweep, "vision.train.connector": "full"})
    second = session.run(job)
    assert second.base.eval_loss == pytest.approx(first.best.eval_loss, rel=1e-5)
    assert second.best.eval_loss < second.base.eval_loss and second.samples
    assert_mirrored(second, f"sqlite:///{tmp_path}/runs/mlflow.db")
    assert_eval_agrees(second)

    tiny_vision.noise(0).save(tmp_path / "0.png")
    with pytest.raises(orc.InputError, match=r"the images of data\.train changed"):
        session.run(orc.load_spec(job, {"on_change": "error"}))
