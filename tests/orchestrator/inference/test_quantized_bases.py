"""Everything that uses a finished run sees the quantized base that it was trained on."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.run_folder.fingerprint import with_stored_defaults
from orchestrator.run_folder.migrations import run_file
from tests.support import plain, quantized
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from tests.support.local import EVAL_ROWS, TRAIN_ROWS
from workers.generation.pyfunc import PyfuncModel
from workers.spec import Spec

STRONG = {"train.lr": 0.02, "train.select": "last"}


def loss_of(model):
    with torch.no_grad():
        return plain.mean_nll(model.eval(), tiny_data.tokenizer(), EVAL_ROWS).item()


def cards_model(folder, monkeypatch):
    monkeypatch.chdir(folder)
    program = Path("README.md").read_text().partition("```python")[2].rpartition("```")[0]
    exec(program, names := {})
    return names["model"]


def assert_used_as_trained(run, tmp_path, monkeypatch):
    reported = pytest.approx(run.best.eval_loss, rel=1e-5)
    exported = orc.export(run.path, tmp_path / "export").path
    registered = PyfuncModel(run.best.path, json.loads(Path(run.path, "generation.json").read_text()))
    assert orc.evaluate(run).scores["eval_loss"].tuned.value == reported
    for user in (orc.open_model(run), orc.open_model(exported), registered):
        assert loss_of(user._completer.model) == reported
    assert registered.predict(["cat"]) == [run.generate("cat")]
    assert loss_of(cards_model(exported, monkeypatch)) == reported


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_moe", "nf4"),
        *(
            pytest.param(*case, marks=pytest.mark.acceptance)
            for case in [
                ("qwen3_moe", "int8"),
                ("nemotron_h", "nf4"),
                ("qwen3_5_moe", "nf4"),
                ("qwen3_5", "nf4"),
            ]
        ),
    ],
)
def test_quantized_experts_are_used_as_they_were_trained(tiny, tmp_path, monkeypatch, family, kind):
    run = finished_run(tiny(family), tmp_path, STRONG | {"model.quantization": kind})
    assert_used_as_trained(run, tmp_path, monkeypatch)
    exact_experts = orc.evaluate(run, overrides={"model.quantize_experts": False}).scores["eval_loss"]
    if "moe" in family:
        assert exact_experts.tuned.value != pytest.approx(run.best.eval_loss, rel=1e-5)


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", [None, "nf4"])
def test_an_mxfp4_base_is_used_as_it_was_trained_and_merges(tmp_path, monkeypatch, kind):
    stored, _ = quantized.mxfp4_checkpoint(tmp_path)
    run = finished_run(stored, tmp_path, STRONG | {"model.quantization": kind})
    assert_used_as_trained(run, tmp_path, monkeypatch)
    merged = Path(orc.export(run.path, tmp_path / "merged", merge=True).path)
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    unquantized = orc.evaluate(run, overrides={"model.quantization": None}).scores["eval_loss"].tuned.value
    assert plain.saved_loss(merged, EVAL_ROWS) == pytest.approx(unquantized, rel=1e-5)


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_bitsandbytes_base_is_used_as_it_was_trained(tiny, tmp_path, monkeypatch, kind):
    stored, _ = quantized.bitsandbytes_checkpoint(
        tiny(), kind, tmp_path, torch.bfloat16, bnb_4bit_compute_dtype=torch.float16
    )
    run = finished_run(stored, tmp_path, STRONG)
    assert_used_as_trained(run, tmp_path, monkeypatch)
    with pytest.raises(orc.InputError, match="stored quantized"):
        orc.export(run.path, tmp_path / "merged", merge=True)


@pytest.mark.slow
def test_a_run_of_the_first_release_keeps_its_experts_unquantized(tiny, tmp_path):
    settings = STRONG | {
        "model.quantization": "nf4",
        "model.quantize_experts": False,
        "lora.targets": ["q_proj"],
    }
    run = finished_run(tiny("qwen3_moe"), tmp_path, settings)
    identity, saved = (
        json.loads(Path(run.path, name).read_text()) for name in ("run.json", "generation.json")
    )
    del identity["spec"]["model"]["quantize_experts"]
    Path(run.path, "run.json").write_text(json.dumps(identity := identity | {"format": 1}))
    for key in ("quantize_experts", "quantized_weights", "unquantized"):
        del saved[key]
    for file in Path(run.path).rglob("generation.json"):
        file.write_text(json.dumps(saved))

    registered = PyfuncModel(run.best.path, saved)
    for user in (
        orc.open_model(run.path),
        orc.open_model(orc.export(run.path, tmp_path / "export").path),
        registered,
    ):
        assert loss_of(user._completer.model) == pytest.approx(run.best.eval_loss, rel=1e-5)
    again = orc.load_spec(
        {"name": "job", "model": {"name": "m", "quantization": "nf4"}, "data": {"train": "a"}}
    )
    assert again.model.quantize_experts
    assert not with_stored_defaults(again, run_file(identity)["defaults"]).model.quantize_experts
    assert not Spec.model_validate(run_file(identity)["spec"]).model.quantize_experts


@pytest.mark.parametrize("command", ["check", "run"])
def test_the_commands_refuse_a_format_before_they_need_its_weights(tiny, tmp_path, command):
    model = quantized.variant(tiny(), tmp_path / "model", {"quant_method": "awq", "bits": 4})
    data = tiny_data.write_jsonl(tmp_path / "train.jsonl", TRAIN_ROWS)
    spec = {
        "name": "job",
        "output": str(tmp_path / "runs"),
        "model": {"name": model},
        "data": {"train": data},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(spec))
    done = CliRunner().invoke(app, [command, str(tmp_path / "job.yaml")])
    assert done.exit_code == 2 and "stored quantized, in awq" in " ".join(done.stderr.split())


@pytest.mark.acceptance
def test_check_counts_what_quantization_saves(tmp_path):
    data = tiny_data.write_jsonl(tmp_path / "train.jsonl", TRAIN_ROWS)
    tiny_data.tokenizer().save_pretrained(model := tmp_path / "model")
    transformers.MixtralConfig().save_pretrained(model)  # 47B parameters, and no weights

    def gigabytes(**settings):
        spec = {"model": {"name": str(model), "dtype": "bf16", **settings}, "data": {"train": data}}
        return orc.check(spec | {"name": "job", "output": str(tmp_path)}).estimate.memory_bytes / 1e9

    whole = gigabytes()
    assert whole - gigabytes(quantization="nf4", quantize_experts=False) == pytest.approx(2, abs=0.1)
    # 24.5 GB of weights in place of 93.4, and one layer's largest stack dequantized.
    assert whole - gigabytes(quantization="nf4") == pytest.approx(93.4 - 24.5 - 1.9, abs=0.1)
