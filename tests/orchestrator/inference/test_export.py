"""An export needs nothing of this project, and computes what was trained."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.inference.merged.weights import WeightWriter
from tests.support import plain
from tests.support.finished import card_output, finished_run
from tests.support.local import EVAL_ROWS
from tests.workers.model.test_special_tokens import CHATML, ROWS

STRONG = {"train.lr": 0.02}


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings", "tied"),
    [
        ("llama", {"lora.variant": "dora"}, False),
        ("gpt2", {"lora.variant": "rslora"}, True),
        ("llama", CHATML, False),
        ("tied", CHATML, True),
        ("tied", {"lora.modules_to_save": ["lm_head"]}, False),
        ("tied", {"lora.modules_to_save": ["embed_tokens"]}, False),
        ("tied", CHATML | {"lora.modules_to_save": ["embed_tokens", "lm_head"]}, False),
    ],
    ids=["dora", "gpt2", "new tokens", "tied new tokens", "a tied head", "tied embeddings", "both ends"],
)
def test_a_merged_model_gives_the_adapters_logits_in_plain_transformers(
    tiny, tmp_path, architecture, settings, tied
):
    run = finished_run(tiny(architecture), tmp_path, STRONG | settings)
    done = orc.export(run, tmp_path / "out", merge=True)
    assert not (tmp_path / "out/adapter_config.json").exists()
    assert json.loads((tmp_path / "out/config.json").read_text()).get("tie_word_embeddings", True) == tied
    ids, again = (
        AutoTokenizer.from_pretrained(path).encode("red<sku> cat") for path in (run.best.path, done.path)
    )
    assert ids == again
    whole = AutoModelForCausalLM.from_pretrained(done.path)
    expected = logits(AutoPeftModelForCausalLM.from_pretrained(run.best.path), ids)
    torch.testing.assert_close(logits(whole, ids), expected, atol=1e-4, rtol=0)
    base = logits(AutoModelForCausalLM.from_pretrained(tiny(architecture)), ids[:2])
    assert (base - expected[:2, : base.shape[1]]).abs().max() > 0.1
    assert plain.saved_loss(Path(done.path), EVAL_ROWS) == pytest.approx(run.best.eval_loss, rel=1e-5)


@pytest.mark.slow
def test_an_added_token_keeps_its_id_and_a_merged_model_stops_by_itself(tiny, tmp_path):
    settings = {"train.max_steps": 60, "train.lr": 0.03, "lora.r": 8}
    run = finished_run(tiny(), tmp_path, CHATML | settings, ROWS, ROWS)
    for merge, loader in ((False, AutoPeftModelForCausalLM), (True, AutoModelForCausalLM)):
        folder = orc.export(run, tmp_path / str(merge), merge=merge).path
        tokenizer, model = AutoTokenizer.from_pretrained(folder), loader.from_pretrained(folder)
        assert tokenizer.get_vocab() == AutoTokenizer.from_pretrained(run.best.path).get_vocab()
        assert orc.open_model(folder).generate("cat") == "red<sku>"
    chat = [{"role": "user", "content": "cat"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=9)[0]).endswith("\nred<sku><|im_end|>")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_qlora_adapter_is_merged_into_full_precision_and_the_gap_is_reported(tiny, tmp_path, kind):
    run = finished_run(tiny(), tmp_path, STRONG | {"model.quantization": kind})
    done = orc.export(run, tmp_path / "out", merge=True)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {
        torch.float32
    }
    assert done.loss_as_trained == pytest.approx(run.best.eval_loss, rel=1e-5)
    assert done.loss_as_exported == pytest.approx(plain.saved_loss(Path(done.path), EVAL_ROWS), rel=1e-5)
    assert done.loss_as_exported != done.loss_as_trained
    for words in (repr(done), (tmp_path / "out/README.md").read_text()):
        assert f"{done.loss_as_trained:.4f} as trained" in words


def test_half_precision_halves_the_file_and_its_cost_is_reported(trained, tmp_path):
    full, half = (orc.export(trained, tmp_path / kind, merge=True, dtype=kind) for kind in ("fp32", "bf16"))
    assert AutoModelForCausalLM.from_pretrained(half.path).dtype == torch.bfloat16
    assert half.bytes < 0.7 * full.bytes and full.loss_as_trained is None
    assert 0 < abs(half.loss_as_exported - trained.best.eval_loss) < 0.02


@pytest.mark.slow
def test_a_run_of_all_weights_is_exported_as_a_model(tiny, tmp_path):
    run = finished_run(tiny("tied"), tmp_path, {"lora": None})
    done = orc.export(run, tmp_path / "out")
    assert done.kind == "model"
    assert plain.saved_loss(Path(done.path), EVAL_ROWS) == pytest.approx(run.best.eval_loss, rel=1e-5)


@pytest.mark.parametrize("merge", [[], ["--merge"]])
def test_the_cards_program_and_the_folder_answer_as_the_run_does(
    trained, tmp_path, monkeypatch, capsys, merge
):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(app, ["export", trained.path, ".", *merge])
    assert done.exit_code == 0 and "gives the same logits" in done.stdout, done.stderr
    answer = trained.generate("Hello")
    assert answer and card_output(Path("README.md").read_text(), capsys) == answer
    assert orc.open_model(tmp_path).generate("Hello") == answer


def test_an_export_that_differs_never_appears(tiny, tmp_path, monkeypatch):
    run = finished_run(tiny("tied"), tmp_path, STRONG | {"lora.modules_to_save": ["lm_head"]})
    write = WeightWriter.write

    def save_without_the_head(writer, stage):
        write(writer, stage)
        weights = load_file(stage / "model.safetensors")
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        save_file(weights, stage / "model.safetensors", {"format": "pt"})

    monkeypatch.setattr(WeightWriter, "write", save_without_the_head)
    with pytest.raises(orc.RunError, match="logits are off"):
        orc.export(run, tmp_path / "exports/out", merge=True)
    assert not list((tmp_path / "exports").iterdir())


def test_nothing_is_overwritten_and_no_option_is_ignored(trained, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(orc.InputError, match="exists already"):
        orc.export(trained, tmp_path)
    with pytest.raises(orc.InputError, match="Merge it, or remove dtype"):
        orc.export(trained, tmp_path / "out", dtype="bf16")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    "use", [orc.open_model, lambda path: orc.export(path, path.parent / "out", merge=True)]
)
def test_an_adapter_whose_keys_do_not_fit_is_refused(trained, tmp_path, use):
    file = shutil.copytree(trained.best.path, tmp_path / "copy") / "adapter_model.safetensors"
    save_file({f"extra.{name}": tensor for name, tensor in load_file(file).items()}, file)
    with pytest.raises(orc.InputError, match="has no place for"):
        use(file.parent)


@pytest.mark.slow
def test_a_fresh_process_prints_only_the_result_and_asks_the_hub_for_nothing(trained, command, hub):
    done = command("export", trained.path, "out", "--merge", "--json", HF_ENDPOINT=hub.url).finish()
    assert json.loads(done.stdout)["kind"] == "model" and (done.stderr, hub.paths) == ("", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("tied", {"target_modules": ["lm_head"]}), ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]})],
    ids=["on a tied head", "resized"],
)
def test_another_tools_adapter_is_merged_too(tiny, tmp_path, architecture, options):
    base = shutil.copytree(tiny(architecture), tmp_path / "base")
    (base / "generation_config.json").write_text('{"temperature": 0.9}')  # which transformers will not save
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if "modules_to_save" in options:
        tokenizer.add_tokens([f"<{number}>" for number in range(40)])
        model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig(init_lora_weights=False, **options)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "theirs")
    out, ids = orc.export(tmp_path / "theirs", tmp_path / "out", merge=True).path, tokenizer.encode("red<39>")
    torch.testing.assert_close(
        logits(AutoModelForCausalLM.from_pretrained(out), ids), logits(model, ids), atol=1e-4, rtol=0
    )
    assert len({file.stat().st_mode for file in Path(out).iterdir()}) == 1


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("adapter_config.json", {"peft_type": "IA3"}, "is a IA3 adapter"),
        ("adapter_config.json", {"base_model_name_or_path": None}, "names no base model"),
        ("adapter_config.json", {"base_model_name_or_path": "/no/such/base"}, "is not a folder"),
        ("generation.json", {"max_new_tokens": 0}, "has a wrong max_new_tokens"),
        ("generation.json", {"format": 2}, "a later release"),
    ],
)
def test_a_folder_with_wrong_settings_is_refused(trained, tmp_path, file, change, message):
    path = shutil.copytree(trained.best.path, tmp_path / "copy") / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    with pytest.raises(orc.InputError, match=message):
        orc.open_model(path.parent)


def test_an_adapter_with_more_layers_than_its_base_is_refused(trained, tmp_path):
    file = shutil.copytree(trained.best.path, tmp_path / "copy") / "adapter_model.safetensors"
    deeper = {name.replace("layers.1.", "layers.2."): t.clone() for name, t in load_file(file).items()}
    save_file(load_file(Path(trained.best.path, file.name)) | deeper, file)
    with pytest.raises(orc.InputError, match="no place for"):
        orc.open_model(file.parent)
