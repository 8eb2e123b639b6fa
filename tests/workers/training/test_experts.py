"""Adapted experts train as in plain PEFT, reload there, and merge."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForCausalLM

from orchestrator.preflight.adapted import frozen_experts
from tests.support import local, plain, tasks
from tests.support import tiny as tiny_data
from tests.support.families import SIZES
from tests.support.local import EVAL_ROWS, Listener, identical, make_job, tensors, weights_folder
from tests.support.yardstick import assert_equals_plain_loop
from workers.contract.protocol import Segment
from workers.model.weights import merge_adapter
from workers.runtime.worker import Worker

ONE_STEP = {"train.max_steps": 1, "train.lr": 0.05}


def saved_config(job):
    return json.loads((weights_folder(job) / "adapter_config.json").read_text())


def assert_reloads(job, history):
    reloaded = plain.saved_loss(weights_folder(job), EVAL_ROWS, job.spec.model.name)
    assert reloaded == pytest.approx(history[-1]["eval_loss"], rel=1e-5)


@pytest.fixture(scope="module")
def phimoe(tmp_path_factory):
    """Its jitter is wide enough to show, both as noise in training and as a margin at inference."""
    settings = {"num_local_experts": 4, "intermediate_size": 16, "num_hidden_layers": 1}
    noise = {"router_jitter_noise": 0.3, "input_jitter_noise": 0.3}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("phimoe", **SIZES | settings | noise))
    model.save_pretrained(folder := tmp_path_factory.mktemp("phimoe"))
    tiny_data.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_a_router_with_jitter_trains_as_it_runs_at_inference(phimoe, tmp_path):
    job = make_job(phimoe, tmp_path)
    assert_equals_plain_loop(job, history := local.train(job))
    assert_reloads(job, history)


@pytest.mark.slow
def test_experts_that_peft_cannot_wrap_stay_frozen_while_attention_trains(tmp_path):
    """DBRX takes its experts' weights from outside their module. Its router has jitter too."""
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
    experts = {"hidden_size": 32, "ffn_hidden_size": 16, "moe_top_k": 2, "moe_jitter_eps": 0.3}
    sizes = {"vocab_size": SIZES["vocab_size"], "d_model": 32, "n_heads": 4, "n_layers": 1}
    config = AutoConfig.for_model("dbrx", **sizes, attn_config=attention, ffn_config=experts)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder := tmp_path / "dbrx")
    tiny_data.tokenizer().save_pretrained(folder)
    job = make_job(str(folder), tmp_path)
    assert_equals_plain_loop(job, local.train(job))
    assert saved_config(job)["target_modules"] == ["Wqkv", "out_proj"]
    assert frozen_experts(AutoPeftModelForCausalLM.from_pretrained(weights_folder(job))) == 3 * 4 * 16 * 32


@pytest.mark.acceptance
@pytest.mark.parametrize("architecture", ["glm4_moe", "gpt_oss", "llama4_text", "nemotron_h"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_adapted_experts_equal_the_plain_loop(tiny, tmp_path, architecture, checkpointing):
    settings = {"lora.experts": 2, "compute.activation_checkpointing": checkpointing}
    job = make_job(tiny(architecture), tmp_path, settings)
    assert_equals_plain_loop(job, history := local.train(job))
    assert_reloads(job, history)


@pytest.mark.slow
def test_dropout_spares_the_experts_says_so_and_the_adapter_reloads_and_merges(tiny, tmp_path):
    job, listener = make_job(tiny("glm4_moe"), tmp_path, ONE_STEP | {"lora.dropout": 0.5}), Listener()
    history = local.train(job, worker := Worker(job, listener))
    assert "experts get plain LoRA, without lora.dropout" in listener.notes[-1]
    assert_reloads(job, history)
    without = local.train(job, worker, "without", {"lora.dropout": 0.0})
    assert without[0]["grad_norm"] != pytest.approx(history[0]["grad_norm"], rel=1e-3)

    merged = merge_adapter(AutoPeftModelForCausalLM.from_pretrained(weights_folder(job))).eval()
    with torch.no_grad():
        loss = plain.mean_nll(merged, tiny_data.tokenizer(), EVAL_ROWS).item()
    assert loss == pytest.approx(history[-1]["eval_loss"], rel=1e-5)
    base = AutoModelForCausalLM.from_pretrained(tiny("glm4_moe")).state_dict()
    changed = {name for name, weight in merged.state_dict().items() if not torch.equal(weight, base[name])}
    assert (
        "model.layers.1.mlp.experts.down_proj" in changed and "model.layers.1.mlp.gate.weight" not in changed
    )


@pytest.mark.acceptance
@pytest.mark.parametrize("targets", [["experts.down_proj"], ["gate_proj", "down_proj"], "all-linear"])
def test_plain_peft_adds_no_experts_to_those_that_were_trained(tmp_path, targets):
    """Full names, as `modules_to_save` brings them about, are many, and PEFT shortens a long list."""
    model = tiny_data.save_model("glm4_moe", tmp_path / "deep", num_hidden_layers=12)
    keys = {"lora.targets": targets, "lora.experts": "auto" if len(targets) == 1 else False}
    job = make_job(model, tmp_path, ONE_STEP | keys | {"lora.modules_to_save": ["layers.0.mlp"]})
    assert_reloads(job, local.train(job))
    reloaded = AutoPeftModelForCausalLM.from_pretrained(weights_folder(job))
    assert len(reloaded.base_model.targeted_parameter_names) == (11 if len(targets) == 1 else 0)


@pytest.mark.acceptance
def test_trials_on_one_warm_base_resume_bit_for_bit_and_leave_it_as_it_was(tiny, tmp_path):
    job, params = make_job(tiny("glm4_moe"), tmp_path), {"lora.experts": 2, "lora.dropout": 0.2}
    worker = Worker(job, Listener())
    local.train(job, worker, "before")
    worker.do(Segment("resumed", params, 2))
    local.train(job, worker, "frozen", {"lora.experts": False})
    for trial in ("uninterrupted", "resumed"):
        local.train(job, worker, trial, params)
    local.train(job, worker, "after")
    before, uninterrupted, resumed, after = (
        tensors(weights_folder(job, trial)) for trial in ("before", "uninterrupted", "resumed", "after")
    )
    assert identical(resumed, uninterrupted) and identical(before, after)


@pytest.mark.acceptance
def test_an_adapter_with_experts_goes_on_training(tiny, tmp_path):
    first = make_job(tiny("glm4_moe"), tmp_path / "first", ONE_STEP)
    local.train(first)
    settings = ONE_STEP | {"model.adapter": str(weights_folder(first)), "lora.dropout": 0.1}
    job = make_job(tiny("glm4_moe"), tmp_path / "second", settings)
    assert_reloads(job, local.train(job))
    assert saved_config(job) == saved_config(first)


@pytest.mark.acceptance
@pytest.mark.parametrize("objective", ["dpo", "grpo with kl"])
def test_the_reference_model_has_the_experts_as_they_began(tiny, tmp_path, monkeypatch, objective):
    def history(name):
        settings = tasks.SETTINGS[objective] | {"lora.targets": ["gate_up_proj"], "train.lr": 0.03}
        return local.train(
            make_job(tiny("mixtral"), tmp_path / name, settings, tasks.TRAIN_ROWS, tasks.EVAL_ROWS)
        )

    factored = history("factored")
    differences = local.column(factored, "train_reward_margin" if objective == "dpo" else "train_kl")
    assert differences[0] == pytest.approx(0, abs=1e-5) and abs(differences[-1]) > 1e-4
    monkeypatch.setattr("workers.engine.base.keep_update_factored", lambda _: None)
    local.assert_same_training(factored, history("summed"), rtol=1e-3)


@pytest.mark.acceptance
@pytest.mark.parametrize("architecture", ["glm4_moe", "gpt_oss", "llama4_text"])
def test_experts_learn_in_half_precision_as_in_full(tiny, tmp_path, architecture):
    settings = {"lora.targets": ["gate_up_proj", "experts.down_proj"], "train.max_steps": 2}
    half, full = (
        local.train(make_job(tiny(architecture), tmp_path / dtype, settings | {"model.dtype": dtype}))
        for dtype in ("bf16", "fp32")
    )
    local.assert_same_training(half, full, rtol=0.1)
