"""Each objective against its definition, under any packing, and across a break."""

import json
import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from tests.support import formulas, local, plain, tasks
from tests.support.local import Listener, column, identical, tensors, weights_folder
from tests.support.scarce import room_for
from tests.support.tasks import EVAL_ROWS, TRAIN_ROWS, make_job
from tests.support.yardstick import step_gradients
from workers.contract.protocol import Baseline, Segment
from workers.model import logprobs
from workers.runtime.worker import Worker


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    found = {}

    def unbroken(name):
        if name not in found:
            job = make_job(name, tiny(), tmp_path_factory.mktemp("objective"))
            found[name] = job, local.train(job)
        return found[name]

    return unbroken


def by_definition(name, model, reference, tokenizer, step):
    rows = (TRAIN_ROWS[4:], TRAIN_ROWS[:4])[step % 2]
    pairs = [formulas.halves(tokenizer, row) for row in rows]
    weighting = {"smoothing": 0.1, "gamma": 2.0, "weighted": True} if name in ("weighted", "hybrid") else {}
    if name in ("continued", "new"):
        blocks = formulas.blocks(tokenizer, TRAIN_ROWS, 24)
        batches = [blocks[at : at + 4] for at in range(0, len(blocks), 4)] * 4
        return formulas.likelihood(model, tokenizer, batches[step - 1], smoothing=0.1 if name == "new" else 0)
    if name.startswith("dpo"):
        return formulas.dpo(model, reference, tokenizer, rows, 0.3 if name == "dpo" else 0.1)
    if name.startswith("grpo"):
        return formulas.grpo(model, reference, tokenizer, rows, step, 3, 0 if name == "grpo" else 0.5, 0.8, 7)
    supervised = formulas.likelihood(model, tokenizer, pairs, **weighting)
    if name == "weighted":
        return supervised
    return 0.6 * supervised + 0.4 * formulas.self_critical(model, tokenizer, rows, step, 0.8, 7)


def model_after(job, folder, step):
    lora, weights = None, weights_folder(job, step=step) if step else None
    if job.spec.lora:
        saved = json.loads((weights_folder(job) / "adapter_config.json").read_text())
        lora = {"r": 3, "lora_alpha": 6, "target_modules": saved["target_modules"]}
    if job.spec.model.init and not step:
        torch.manual_seed(0)
        size = len(AutoTokenizer.from_pretrained(folder))
        return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=size, **tasks.SIZES))
    return plain.model_at(folder, weights, lora)


@pytest.mark.parametrize("name", tasks.SETTINGS)
@pytest.mark.slow
def test_losses_and_gradients_equal_the_definition(tiny, unbroken, name):
    (job, history), tokenizer = unbroken(name), AutoTokenizer.from_pretrained(tiny())
    reference = model_after(job, tiny(), 0)
    for step, record in enumerate(history, 1):
        model = model_after(job, tiny(), step - 1)
        (loss := by_definition(name, model, reference, tokenizer, step)).backward()
        # A group's advantages cancel, so its loss is near 0 however large its terms are.
        assert record["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-6 if "grpo" in name else 0)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item()
        assert record["grad_norm"] == pytest.approx(norm, rel=1e-5) and norm > 0
        wanted = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
        local.assert_close_tensors(step_gradients(job, step), wanted)
        parts = [value for key, value in record.items() if key.startswith("loss_")]
        assert sum(parts) == pytest.approx(record["loss"]) if name != "continued" else not parts


@pytest.mark.slow
@pytest.mark.parametrize("name", tasks.SETTINGS)
@pytest.mark.parametrize(
    "compute",
    [
        {"packing": "none"},
        {"packing": "flat", "micro_batch_tokens": 40, "activation_checkpointing": True},
        {"packing": "tree", "micro_batch_tokens": 1},
    ],
    ids=lambda compute: compute["packing"],
)
def test_packing_and_budgets_change_nothing(tiny, tmp_path, monkeypatch, unbroken, name, compute):
    expected_job, expected = unbroken(name)
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 320 * 16)
    job = make_job(name, tiny(), tmp_path, {"compute": compute})
    tasks.assert_same_training(local.train(job), expected)
    local.assert_close_tensors(local.first_moments(job), local.first_moments(expected_job))


@pytest.mark.slow
@pytest.mark.parametrize("name", tasks.SETTINGS)
def test_a_fresh_worker_resumes_bit_for_bit(tiny, tmp_path, name):
    dropout = {"lora.dropout": 0.2} if "lora" not in tasks.SETTINGS[name] else {}
    job = make_job(name, tiny(), tmp_path, dropout)
    whole = local.train(job, trial="whole")
    Worker(job, Listener()).do(Segment("t", {}, 2))
    resumed = local.train(job, Worker(job, listener := Listener()))
    assert listener.steps == [3, 4] and local.without_times(resumed) == local.without_times(whole)
    assert identical(tensors(weights_folder(job)), tensors(weights_folder(job, "whole")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("weighted", "label_smoothing", 0.3),
        ("weighted", "focal_gamma", 50.0),
        ("weighted", "token_weights.numeric", 5.0),
        ("weighted", "token_weights.structural", 5.0),
        ("weighted", "token_weights.other", 5.0),
        ("continued", "label_smoothing", 0.3),
        ("continued", "focal_gamma", 50.0),
        ("self-critical", "self_critical.weight", 0.8),
        ("self-critical", "generation.temperature", 1.5),
        ("self-critical", "generation.max_new_tokens", 3),
        ("dpo", "beta", 3.0),
        ("grpo", "beta", 3.0),
        ("grpo", "num_generations", 4),
        ("grpo", "generation.temperature", 1.5),
        ("grpo", "generation.max_new_tokens", 3),
        ("grpo", "rewards", [tasks.REWARDS[0], tasks.REWARDS[1] | {"weight": -2.0}]),
    ],
)
def test_every_option_changes_the_gradient(tiny, tmp_path, unbroken, name, key, value):
    local.train(job := make_job(name, tiny(), tmp_path, {f"objective.{key}": value}))
    with pytest.raises(AssertionError):
        local.assert_close_tensors(step_gradients(job, 4), step_gradients(unbroken(name)[0], 4), 1e-3)


@pytest.mark.slow
def test_weights_of_one_give_plain_training_and_the_held_out_loss_is_never_weighted(tiny, tmp_path, unbroken):
    plainly = {"objective": {}}
    ones = {"objective": {"token_weights": {"numeric": 1, "structural": 1}}}
    plain_job, weighted_job = (
        make_job("weighted", tiny(), tmp_path / str(n), more) for n, more in enumerate((plainly, ones))
    )
    local.assert_same_training(local.train(plain_job), local.train(weighted_job), rtol=0)
    job, history = unbroken("hybrid")
    assert history[-1]["eval_loss"] == pytest.approx(
        plain.saved_loss(weights_folder(job), EVAL_ROWS, tiny()), rel=1e-5
    )
    assert history[0]["train_nll"] == pytest.approx(plain.saved_loss(tiny(), TRAIN_ROWS[:4]), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "grpo with kl", "hybrid"])
def test_running_out_of_memory_changes_nothing(tiny, tmp_path, unbroken, name):
    worker = Worker(job := make_job(name, tiny(), tmp_path), listener := Listener())
    with room_for(40, "keeping"):
        tasks.assert_same_training(local.train(job, worker), unbroken(name)[1])
    assert any("Out of memory" in note for note in listener.notes)


@pytest.mark.slow
def test_a_new_model_starts_near_ln_vocabulary_and_follows_the_seed(tiny, tmp_path):
    job, size = make_job("new", tiny(), tmp_path), len(AutoTokenizer.from_pretrained(tiny()))
    losses = [
        Worker(replace(job, spec=job.spec.with_params({"train.seed": seed})), Listener())
        .do(Baseline())
        .scores
        for seed in (0, 0, 1)
    ]
    assert losses[0] == losses[1] != losses[2]
    assert losses[0]["eval_loss"] == pytest.approx(math.log(size), rel=0.01)
    local.train(job)
    assert len(AutoModelForCausalLM.from_pretrained(weights_folder(job)).lm_head.weight) == size


@pytest.mark.slow
def test_continued_pretraining_leaves_a_padded_vocabulary_alone(tiny, tmp_path):
    local.train(job := make_job("continued", tiny(), tmp_path, {"lora": None}))
    assert (
        len(tensors(weights_folder(job))["lm_head.weight"])
        == 320
        > len(AutoTokenizer.from_pretrained(tiny()))
    )


def test_held_out_pairs_start_at_ln_2_and_then_get_their_margins(tiny, unbroken):
    job, history = unbroken("dpo")
    at_start = Worker(job, Listener()).do(Baseline()).scores
    assert at_start == pytest.approx(
        {"eval_loss": math.log(2), "reward_accuracy": 0.5, "reward_margin": 0, "log_ratio_margin": 0},
        abs=1e-12,
    )
    models = model_after(job, tiny(), 4), model_after(job, tiny(), 0)
    margins = formulas.margins(*models, AutoTokenizer.from_pretrained(tiny()), EVAL_ROWS).detach()
    expected = {"log_ratio_margin": margins, "reward_margin": 0.3 * margins, "reward_accuracy": margins > 0}
    expected["eval_loss"] = torch.nn.functional.softplus(-0.3 * margins)
    for name, values in expected.items():
        assert history[-1][name] == pytest.approx(values.float().mean().item(), abs=2e-5)


def test_held_out_rewards_are_those_of_greedy_completions(tiny, unbroken):
    (job, history), tokenizer = unbroken("grpo"), AutoTokenizer.from_pretrained(tiny())
    model = model_after(job, tiny(), 4)
    answers = [formulas.answer(model, tokenizer, formulas.halves(tokenizer, row)[0], 7) for row in EVAL_ROWS]
    mean = sum(map(formulas.reward, [tokenizer] * 7, EVAL_ROWS, answers)) / 7
    assert history[-1]["reward"] == pytest.approx(mean) == -history[-1]["eval_loss"]
    assert history[-1]["reward"] == pytest.approx(history[-1]["letters"] + 0.5 * history[-1]["regex"])
    assert column(history, "train_reward") == pytest.approx(
        [record["train_letters"] + 0.5 * record["train_regex"] for record in history]
    )
