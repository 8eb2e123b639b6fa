"""Another tool's adapter gives plain PEFT's logits, or is refused by name, and leaves the base as it was."""

import dataclasses
import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, EvaConfig, LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import orchestrator as orc
from orchestrator.specs.adapter import OTHER_METHODS
from tests.support import local, plain
from tests.support.adapters import logits, save_adapter
from tests.support.tiny import write_jsonl
from workers.contract.protocol import Baseline
from workers.runtime.worker import Worker

ROWS = local.EVAL_ROWS[:2]
PATTERNS = {
    "rank_pattern": {"^model.layers.1.mlp.down_proj": 4},
    "alpha_pattern": {r"model\.layers\.1\..*": 40},
}
EXPERTS = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
TOWER = {"loader": AutoModelForImageTextToText, "target_modules": ["q_proj", "qkv"], "use_dora": True}
ADAPTERS = {
    "pissa": ("llama", {"init_lora_weights": "pissa"}),
    "olora": ("llama", {"init_lora_weights": "olora"}),
    "eva": ("llama", {"init_lora_weights": "eva", "eva_config": EvaConfig()}),
    "mica": ("llama", {"init_lora_weights": "mica"}),
    "patterns and rslora": ("llama", PATTERNS | {"use_rslora": True}),
    "dora": ("llama", {"use_dora": True}),
    "biases": ("gpt2", {"bias": "all", "target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole head": ("llama", {"modules_to_save": ["lm_head"]}),
    "tokens": ("tied", {"trainable_token_indices": [3, 4, 5]}),
    "replicated layers": ("llama", {"layer_replication": [[0, 2], [1, 2]]}),
    "experts": ("qwen3_moe", EXPERTS),
    "text-only class": ("qwen3_5", PATTERNS | {"target_modules": r"model\.layers\.[13]\..*(q|down)_proj"}),
    "text-only class, whole modules": (
        "qwen3_5",
        {"modules_to_save": ["model.norm"], "trainable_token_indices": {"model.embed_tokens": [3, 4]}},
    ),
    "text-only class, experts": ("qwen3_5_moe", EXPERTS | {"rank_pattern": {"experts.down_proj": 1}}),
    "text-only class, pissa": ("qwen3_5", {"init_lora_weights": "pissa", "layers_to_transform": [1]}),
    "with the tower": ("qwen3_5", TOWER),
}
_IN_CI = ("pissa", "text-only class")
EVERY_KIND = [pytest.param(kind, marks=() if kind in _IN_CI else pytest.mark.acceptance) for kind in ADAPTERS]


def loss_of(model, base):
    with torch.no_grad():
        return plain.mean_nll(model, AutoTokenizer.from_pretrained(base), ROWS).item()


@pytest.fixture(params=EVERY_KIND)
def theirs(request, tiny, tmp_path):
    """The base's folder, the adapter's, and the model that plain PEFT makes of them."""
    architecture, options = ADAPTERS[request.param]
    base, folder = tiny(architecture), tmp_path / "theirs"
    return base, folder, save_adapter(base, folder, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*_pattern keys did not match")
def test_it_is_scored_prompted_and_exported_as_plain_peft_loads_it(theirs, tmp_path):
    base, folder, expected = theirs
    alone, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    assert (logits(expected) - logits(alone)).abs().max() > 0.01
    scores = orc.evaluate(folder, data=write_jsonl(tmp_path / "rows.jsonl", ROWS)).scores["eval_loss"]
    assert scores.tuned.value == pytest.approx(loss_of(expected, base), rel=1e-5)
    assert scores.base.value == pytest.approx(loss_of(alone, base), rel=1e-5)

    opened = orc.open_model(folder)
    for model, is_base in ((alone, True), (expected, False)):
        answer = opened.generate(ROWS[0]["prompt"], max_new_tokens=5, base=is_base)
        assert answer == plain.greedy_answer(model, tokenizer, ROWS[0], 5)

    copy = AutoPeftModelForCausalLM.from_pretrained(orc.export(folder, tmp_path / "copy").path)
    torch.testing.assert_close(logits(copy), logits(expected), atol=1e-4, rtol=0)
    if expected.active_peft_config.layer_replication:
        with pytest.raises(orc.InputError, match=r"cannot be merged .*layer_replication"):
            orc.export(folder, tmp_path / "merged", merge=True)
    else:
        merged = AutoModelForCausalLM.from_pretrained(
            orc.export(folder, tmp_path / "merged", merge=True).path
        )
        torch.testing.assert_close(logits(merged), logits(expected), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_it_trains_on_from_plain_pefts_loss_and_a_warm_base_is_unharmed(theirs, tmp_path):
    base, folder, expected = theirs
    settings = {"model.adapter": str(folder), "train.max_steps": 1}
    job = local.make_job(base, tmp_path, settings, ROWS, ROWS)
    worker = Worker(job, local.Listener())
    alone = pytest.approx(loss_of(AutoModelForCausalLM.from_pretrained(base), base), rel=1e-5)
    assert worker.do(Baseline(without_adapter=True)).scores["eval_loss"] == alone
    assert worker.do(Baseline()).scores["eval_loss"] == pytest.approx(loss_of(expected, base), rel=1e-5)
    reported = local.train(job, worker)[-1]["eval_loss"]
    assert plain.saved_loss(local.weights_folder(job), ROWS, base) == pytest.approx(reported, rel=1e-5)
    assert worker.do(Baseline(without_adapter=True)).scores["eval_loss"] == alone


def relabelled(trained, tmp_path, change):
    file = shutil.copytree(trained.best.path, tmp_path / "copy") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    return file.parent


def continuing(folder, settings=None):
    tree = {"name": "on", "model": {"adapter": str(folder)}, "data": {"train": "rows.jsonl"}}
    return orc.load_spec(tree, settings or {})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("init_lora_weights", init) for init in ("corda", "loftq", "lora_ga", "pissa_niter_4")),
        ("alora_invocation_tokens", [4]),
        ("task_type", "SEQ_CLS"),
        ("peft_type", "VERA"),
    ],
)
def test_what_cannot_be_repeated_is_refused_by_name(trained, tmp_path, key, value):
    folder = relabelled(trained, tmp_path, {key: value})
    for use in (
        orc.open_model,
        continuing,
        lambda folder: orc.evaluate(folder, data=write_jsonl(tmp_path / "rows.jsonl", ROWS)),
        lambda folder: orc.export(folder, tmp_path / "out"),
    ):
        with pytest.raises(orc.InputError, match=value if isinstance(value, str) else key):
            use(folder)


@pytest.mark.parametrize("setting", [{"model.quantization": "nf4"}, {"compute.strategy": "zero3"}])
def test_pissa_is_refused_where_the_bases_weights_cannot_be_rewritten(trained, tmp_path, setting):
    with pytest.raises(orc.InputError, match="pissa, which needs the base's weights whole"):
        continuing(relabelled(trained, tmp_path, {"init_lora_weights": "pissa"}), setting)


def test_an_adapter_that_replaces_base_weights_is_not_trained_without_them(tiny, tmp_path):
    save_adapter(tiny(), tmp_path / "theirs", target_modules=["lm_head"])
    saved, name = (
        load_file(file := tmp_path / "theirs/adapter_model.safetensors"),
        "lm_head.base_layer.weight",
    )
    save_file({key: tensor + key.endswith(name) for key, tensor in saved.items()}, file)
    job = local.make_job(tiny(), tmp_path, {"model.adapter": str(file.parent)}, ROWS, ROWS)
    with pytest.raises(orc.InputError, match=f"replaces the base's {name}"):
        Worker(job, local.Listener()).do(Baseline())


def test_every_option_of_pefts_lora_is_either_supported_or_refused():
    """When PEFT adds one, try it above, and then list it here or in `OTHER_METHODS`."""
    supported = """
        alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying
        eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights layer_replication
        layers_pattern layers_to_transform loftq_config lora_alpha lora_bias lora_dropout lora_ga_config
        megatron_core modules_to_save peft_type peft_version qalora_group_size r rank_pattern revision
        runtime_config target_modules target_parameters task_type trainable_token_indices use_dora use_rslora
    """
    assert {field.name for field in dataclasses.fields(LoraConfig)} == {*supported.split(), *OTHER_METHODS}
