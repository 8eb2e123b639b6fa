"""A merge has all that its base had, in the base's format, and no copy of the old weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import orchestrator as orc
from tests.support import local, plain, quantized
from tests.support.adapters import logits, save_adapter
from tests.support.finished import finished_run
from tests.support.tiny import TEMPLATE, break_training, tokenizer
from tests.workers.model.test_special_tokens import CHATML

KEPT = ("tokenizer.model", "preprocessor_config.json", "video_preprocessor_config.json", "LICENSE")
STALE = ("consolidated.safetensors", "pytorch_model.bin", "model.gguf", "original/consolidated.00.pth")
PRIVATE = ("train.jsonl", "trainer_state.json", "train.py", ".env", "access_tokens.json", "churn.model")
PRIVATE += ("tokenized_rows.json", "customer_vocab.csv", "preprocessor.log", "POLICY_HOLDERS.csv")
NEXT_TOKEN, IN_FP32 = "mtp.fc.weight", "model.norm.weight"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
ONE_STEP = {"train.lr": 0.02, "train.max_steps": 1}
ROWS = local.TRAIN_ROWS[:2], local.EVAL_ROWS[:2]


def read(file):
    return json.loads(Path(file).read_text())


def weights(folder):
    return {
        name: t for file in Path(folder).glob("model*.safetensors") for name, t in load_file(file).items()
    }


@pytest.fixture
def base(tiny, tmp_path):
    """A checkpoint in bf16 and two shards, with the files that transformers 4 wrote, and more."""
    folder = shutil.copytree(tiny(), tmp_path / "base")
    saved = {name: t.clone() if name == IN_FP32 else t.bfloat16() for name, t in weights(folder).items()}
    saved |= {NEXT_TOKEN: torch.randn(4, 4).bfloat16(), IN_FP32: 1 + torch.rand_like(saved[IN_FP32])}
    saved["mtp.head.weight"] = saved["lm_head.weight"].clone()
    (folder / "model.safetensors").unlink()
    places = {name: SHARDS["layers.0" not in name] for name in saved}
    for shard in SHARDS:
        save_file({name: saved[name] for name in saved if places[name] == shard}, folder / shard)
    config = {key: value for key, value in read(folder / "config.json").items() if key != "dtype"}
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    files = {
        "model.safetensors.index.json": {"metadata": {}, "weight_map": places},
        "config.json": config | {"torch_dtype": "bfloat16", "num_nextn_predict_layers": 1},
        "special_tokens_map.json": tokens,
        "tokenizer_config.json": tokens
        | {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<|end|>"]}
        | {"chat_template": TEMPLATE},
        "chat_template.json": {"chat_template": TEMPLATE},
    }
    (folder / "chat_template.jinja").unlink()
    (folder / "original").mkdir()
    for name, content in (files | {name: {"file": name} for name in (*KEPT, *STALE, *PRIVATE)}).items():
        (folder / name).write_text(json.dumps(content))
    return folder


def assert_has_the_bases_files(out, base):
    for name in KEPT:
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert not [name for name in (*STALE, *PRIVATE) if (out / name).exists()]
    index = "model.safetensors.index.json"
    assert read(out / index)["weight_map"] == read(base / index)["weight_map"]
    assert torch.equal(weights(out)[NEXT_TOKEN], weights(base)[NEXT_TOKEN])
    assert torch.equal(weights(out)["mtp.head.weight"], weights(out)["lm_head.weight"])


def test_a_merge_in_the_bases_precision_differs_from_the_base_only_in_what_was_trained(base, tmp_path):
    save_adapter(base, tmp_path / "adapter")
    out = Path(orc.export(tmp_path / "adapter", tmp_path / "out", merge=True, dtype="bf16").path)
    assert_has_the_bases_files(out, base)
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    for name in ("config.json", "special_tokens_map.json"):
        assert read(out / name) == read(base / name)
    template = {"chat_template": (out / "chat_template.jinja").read_text()}
    assert read(out / "tokenizer_config.json") == read(base / "tokenizer_config.json") | template
    assert read(out / "chat_template.json") == template
    before, after = weights(base), weights(out)
    for name, tensor in before.items():
        assert after[name].dtype == tensor.dtype
        assert torch.equal(after[name], tensor) != ("q_proj" in name or "down_proj" in name)


def test_a_base_that_transformers_5_saved_gives_a_tokenizer_that_transformers_4_reads(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    tokenizer(extra_special_tokens=["<|end|>"]).save_pretrained(base)
    assert read(base / "tokenizer_config.json")["tokenizer_class"] == "TokenizersBackend"
    out = Path(orc.export(base, tmp_path / "out").path)
    settings = read(out / "tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings
    assert "<|end|>" in AutoTokenizer.from_pretrained(out).all_special_tokens


def test_a_base_on_the_hub_gives_its_files_and_its_other_weights_are_not_downloaded(base, tmp_path, hub):
    files = [file for file in base.rglob("*") if file.is_file()]
    hub.commit("me/base", {file.relative_to(base).as_posix(): file.read_bytes() for file in files})
    save_adapter(base, tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(read(file) | {"base_model_name_or_path": "me/base"}))
    assert_has_the_bases_files(Path(orc.export(file.parent, tmp_path / "out", merge=True).path), base)
    assert not [path for path in hub.paths if path.endswith(STALE)]


@pytest.mark.slow
def test_new_tokens_and_another_template_reach_every_file_that_has_them(base, tmp_path):
    run = finished_run(str(base), tmp_path, ONE_STEP | CHATML, *ROWS)
    out = Path(orc.export(run, tmp_path / "out", merge=True).path)
    assert_has_the_bases_files(out, base)
    saved, settings = AutoTokenizer.from_pretrained(out), read(out / "tokenizer_config.json")
    new = {token: saved.convert_tokens_to_ids(token) for token in ("<sku>", "<|im_end|>")}
    assert new.items() <= read(out / "added_tokens.json").items()
    assert all(settings["added_tokens_decoder"][str(id_)]["content"] == token for token, id_ in new.items())
    assert read(out / "special_tokens_map.json")["eos_token"] == settings["eos_token"] == "<|im_end|>"
    assert "<|im_start|>" in settings["chat_template"] == read(out / "chat_template.json")["chat_template"]
    assert read(out / "config.json")["vocab_size"] == len(weights(out)["lm_head.weight"]) >= len(saved)
    # What transformers 4 cannot read.
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings


@pytest.mark.slow
def test_a_run_of_all_weights_gets_its_bases_files_and_says_so_if_they_are_gone(base, tmp_path):
    run = finished_run(str(base), tmp_path, ONE_STEP | {"lora": None}, *ROWS)
    assert_has_the_bases_files(Path(orc.export(run, tmp_path / "out").path), base)
    shutil.rmtree(base)
    alone = Path(orc.export(run, tmp_path / "alone").path)
    assert "without any that only the base has" in (alone / "README.md").read_text()
    assert "only the base has" not in (tmp_path / "out/README.md").read_text()


@pytest.mark.acceptance
def test_a_pickled_base_with_older_names_keeps_them_and_has_no_stale_tied_copy(tiny, tmp_path):
    base = shutil.copytree(tiny("gpt2"), tmp_path / "base")
    saved = {name.removeprefix("transformer."): t.clone() for name, t in weights(base).items()}
    saved |= {"lm_head.weight": saved["wte.weight"], "h.0.attn.bias": torch.ones(1, 1, 4, 4).bool()}
    torch.save(saved, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "trainable_token_indices": [7, 30]}
    expected = logits(save_adapter(base, tmp_path / "adapter", **options))
    out = Path(orc.export(tmp_path / "adapter", tmp_path / "out", merge=True).path)
    after = weights(out)
    assert after.keys() == saved.keys() and not (out / "pytorch_model.bin").exists()
    assert torch.equal(after["lm_head.weight"], after["wte.weight"])
    assert not torch.equal(after["wte.weight"], saved["wte.weight"])
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(out)), expected, atol=1e-4, rtol=0)


@pytest.mark.acceptance
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_moe", "deepseek_v3"])
@pytest.mark.parametrize("is_fused", [False, True], ids=["as first published", "as transformers holds them"])
def test_adapted_experts_are_merged_in_the_layout_that_the_base_has(tiny, tmp_path, family, is_fused):
    base = shutil.copytree(tiny(family), tmp_path / "base")
    if is_fused:
        model = getattr(transformers, read(base / "config.json")["architectures"][0]).from_pretrained(base)
        model.save_pretrained(base, save_original_format=False)
    run = finished_run(str(base), tmp_path, ONE_STEP, *ROWS)
    out = orc.export(run, tmp_path / "out", merge=True).path
    before, after = weights(base), weights(out)
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    assert any(not torch.equal(after[name], before[name]) for name in before if ".experts." in name)
    assert plain.saved_loss(out, ROWS[1]) == pytest.approx(run.best.eval_loss, rel=1e-5)


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", ["mxfp4", "fp8"])
def test_a_base_that_is_dequantized_as_it_loads_is_merged_into_plain_weights(tiny, tmp_path, kind):
    if kind == "mxfp4":
        stored, twin = quantized.mxfp4_checkpoint(tmp_path)
    else:
        source = shutil.copytree(tiny("qwen3_moe"), tmp_path / "source")
        saved = {name: t.clone() for name, t in weights(source).items()}
        save_file(saved | {"mtp.up_proj.weight": torch.randn(20, 40)}, source / "model.safetensors")
        stored, twin = quantized.fp8_checkpoint(source, tmp_path)
    run = finished_run(stored, tmp_path, ONE_STEP, *ROWS)
    out = orc.export(run, tmp_path / "out", merge=True).path
    assert "quantization_config" not in read(Path(out, "config.json"))
    assert {name: t.shape for name, t in weights(out).items()} == {
        n: t.shape for n, t in weights(twin).items()
    }
    assert all(torch.equal(weights(out)[name], t) for name, t in weights(twin).items() if "mtp" in name)
    assert plain.saved_loss(out, ROWS[1]) == pytest.approx(run.best.eval_loss, rel=1e-5)


def test_a_base_with_its_own_code_gives_it_to_the_merge_but_not_its_other_scripts(tiny, tmp_path):
    base = Path(break_training(tiny(), tmp_path / "base", "pass"))
    (base / "broken.py").write_text("from .layers import WIDTH\n" + (base / "broken.py").read_text())
    (base / "layers.py").write_text("WIDTH = 1\n")
    (base / "upload.py").write_text("PASSWORD = 'secret'\n")
    save_adapter(tiny(), tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(read(file) | {"base_model_name_or_path": str(base)}))
    out = orc.export(file.parent, tmp_path / "out", merge=True, trust_remote_code=True).path
    shutil.rmtree(base)
    assert {file.name for file in Path(out).glob("*.py")} == {"broken.py", "layers.py"}
    assert type(AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)).__name__ == "Broken"
