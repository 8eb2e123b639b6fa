"""`eval` and `benchmark`, against the run's own scores and plain calculations."""

import json
import math
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from tests.support import plain
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from tests.support.local import EVAL_ROWS
from tests.workers.model.test_special_tokens import CHATML

TEXTS = [{"text": row["completion"]} for row in tiny_data.rows(9)]


def cli(*arguments, status=0):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == status, (done.stderr, done.exception)
    return done.stderr if status else done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, CHATML, CHATML | {"lora": None}, {"model.quantization": "int8"}], ids=str
)
def test_on_the_held_out_rows_it_finds_the_runs_own_scores(tiny, tmp_path, settings):
    (tmp_path / "scores.py").write_text("def size(completions): return list(map(len, completions))")
    metric = {"eval.metrics": [{"function": f"{tmp_path}/scores.py:size"}], "train.lr": 0.02}
    run = finished_run(tiny(), tmp_path, settings | metric)
    scores = orc.evaluate(run).scores
    for found, own in ((scores["eval_loss"].base, run.base), (scores["eval_loss"].tuned, run.best)):
        assert found.value == pytest.approx(own.eval_loss, rel=1e-5) and found.low < found.value < found.high
    assert (scores["size"].base.value, scores["size"].tuned.value) == pytest.approx(
        (run.base.metrics["size"], run.best.metrics["size"])
    )
    assert scores["perplexity"].tuned.value == pytest.approx(math.exp(run.best.eval_loss), rel=1e-4)
    assert scores["eval_loss"].change.high < 0


def test_the_change_is_paired_and_an_interval_needs_two_prompts(tiny, tmp_path):
    run = finished_run(tiny(), tmp_path, {"train.lr": 1e-6})
    loss = orc.evaluate(run).scores["eval_loss"]
    assert loss.change.high - loss.change.low < (loss.tuned.high - loss.tuned.low) / 100
    single = orc.evaluate(run, rows=1)
    assert (single.data.rows, single.data.unused, single.scores["eval_loss"].tuned.low) == (1, 6, None)
    assert "10 distinct prompts" in repr(single)


@pytest.mark.slow
def test_another_file_is_read_as_in_training_and_every_row_is_counted(trained, tmp_path):
    rows = [{"q": row["prompt"], "a": row["completion"]} for row in EVAL_ROWS]
    file = tiny_data.write_jsonl(tmp_path / "more.jsonl", [*rows, {"q": "cat " * 300, "a": "no"}])
    assert "data.columns" in cli("eval", trained.path, "--data", file, status=2)
    found = json.loads(
        cli("eval", trained.path, "data.columns={prompt: q, completion: a}", "--data", file, "--json")
    )
    assert (found["data"]["rows"], found["data"]["dropped"]) == (7, {"overlong": 1})
    assert found["scores"]["eval_loss"]["tuned"]["value"] == pytest.approx(trained.best.eval_loss, rel=1e-5)
    sample = orc.evaluate(trained, data=EVAL_ROWS, rows=3, overrides={"eval.metrics": ["exact_match"]})
    assert (sample.data.rows, sample.data.unused) == (3, 4) and "exact_match" in repr(sample)


@pytest.mark.slow
def test_a_new_mapping_replaces_the_runs(tiny, tmp_path):
    run = finished_run(tiny(), tmp_path, {"data.columns": {"prompt": "prompt", "completion": "completion"}})
    assert orc.evaluate(run, data=TEXTS, overrides={"data.columns.text": "text"}).data.rows == 9


@pytest.mark.slow
def test_an_adapter_or_a_model_that_stands_alone_is_scored_too(trained, tmp_path):
    adapter, model = (orc.export(trained, tmp_path / str(merge), merge=merge).path for merge in (False, True))
    loss = orc.evaluate(adapter, data=EVAL_ROWS).scores["eval_loss"]
    assert (loss.base.value, loss.tuned.value) == pytest.approx(
        (trained.base.eval_loss, trained.best.eval_loss), rel=1e-5
    )
    alone = orc.evaluate(model, data=EVAL_ROWS).scores["eval_loss"]
    assert alone.base is None and alone.tuned.value == pytest.approx(trained.best.eval_loss, rel=1e-5)
    assert "Name a file with --data" in cli("eval", model, status=2)
    assert orc.evaluate(f"{trained.path}/adapter").data.rows == 7


@pytest.mark.slow
def test_changed_data_is_never_taken_for_the_held_out_rows(tiny, tmp_path):
    run = finished_run(tiny(), tmp_path)
    tiny_data.write_jsonl(tmp_path / "eval.jsonl", tiny_data.rows(7, start=50))
    assert "its data has changed" in cli("eval", run.path, status=2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["eval", "train.lr=1"], "train.lr cannot be set here"),
        (["eval", "data.max_length=9"], "Name one with --data"),
        (["eval", "--data", "gone.csv"], "gone.csv does not exist"),
        (["eval", "eval.generation.max_new_tokens=9"], "is for task metrics"),
        (["benchmark", "--only", "perplexty"], "Use perplexity"),
        (["benchmark", "--length", "300"], "context is 256"),
        (["benchmark", "--only", "memory", "--rows", "3"], "are for the perplexity"),
    ],
)
def test_a_wrong_argument_gets_one_message(trained, arguments, words):
    assert words in cli(arguments[0], trained.path, *arguments[1:], status=2)


@pytest.mark.slow
def test_a_mistyped_run_is_not_looked_up_on_the_hub(trained, hub, monkeypatch):
    monkeypatch.chdir(Path(trained.path).parents[1])
    assert "Did you mean job?" in cli("eval", "runs/jbo", status=2) and not hub.paths


@pytest.mark.slow
def test_a_folder_cannot_vouch_for_its_own_code(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "generation.json").write_text('{"format": 1, "trust_remote_code": true}')
    assert "--trust-remote-code" in cli("generate", folder, "cat", status=2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("batch_size", "length"), [(1, None), (4, None), (4, 8)])
def test_perplexity_is_the_total_nll_over_the_total_tokens(tiny, batch_size, length):
    found = orc.benchmark(tiny("gpt2"), only="perplexity", data=TEXTS, batch_size=batch_size, length=length)
    expected, tokens = plain.perplexity(tiny("gpt2"), [row["text"] for row in TEXTS], length)
    assert (found.perplexity, found.data.tokens) == (pytest.approx(expected, rel=1e-5), tokens)
    assert found.data.truncated == (4 if length else 0) and found.training_tokens_per_second is None


@pytest.mark.slow
def test_all_or_each_is_measured_and_timing_leaves_the_weights_alone(trained, tiny):
    found = json.loads(cli("benchmark", trained.path, "--json"))
    assert all(found.values()) and found["loss"] == pytest.approx(trained.best.eval_loss, rel=1e-5)
    table = cli("benchmark", tiny(), "--only", "training,memory", "--length", 16, "--batch-size", 2)
    assert "2 × 16" in table and "peak memory" in table and table.count("tokens/s") == 1
    assert "perplexity, name a file" in cli("benchmark", tiny(), "--length", 8)
