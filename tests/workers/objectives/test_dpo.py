"""DPO against TRL, and what its reference model costs."""

import json
import re
import shutil

import pytest
import torch
from peft import set_peft_model_state_dict
from transformers import AutoTokenizer

from benchmarks.dpo_peer import trl_trainer
from benchmarks.peers import Setting
from tests.support import formulas, local, plain
from tests.support.local import Listener, weights_folder
from tests.support.tasks import TRAIN_ROWS, make_job
from tests.support.yardstick import step_gradients
from workers.contract.protocol import Baseline, Segment
from workers.runtime.worker import Worker


@pytest.mark.slow
def test_loss_and_gradients_equal_trls(tiny, tmp_path):
    job, tokenizer = (
        make_job("dpo", tiny(), tmp_path, {"train.clip": 0}),
        AutoTokenizer.from_pretrained(tiny()),
    )
    history = local.train(job)
    targets = json.loads((weights_folder(job) / "adapter_config.json").read_text())["target_modules"]
    model = plain.model_at(tiny(), None, {"r": 3, "lora_alpha": 6, "target_modules": targets})
    pairs = []
    for row in TRAIN_ROWS[:4]:
        (prompt, chosen), (_, rejected) = (
            formulas.halves(tokenizer, row, key) for key in ("completion", "rejected")
        )
        pairs.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    trainer = trl_trainer(model, pairs, [], 4, Setting(4), beta=0.3, output_dir=str(tmp_path / "trl"))
    # Only now, since TRL takes the adapter that it is given for the reference.
    set_peft_model_state_dict(trainer.model.eval(), local.tensors(weights_folder(job, step=2)))
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    loss.backward()
    assert history[2]["loss"] == pytest.approx(loss.item(), rel=1e-5) != history[0]["loss"]
    wanted = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    local.assert_close_tensors(step_gradients(job, 3), wanted)


def embedded(action):
    """Counts the tokens that go through the model, with and without gradients, and its embeddings."""
    counts, models = {True: 0, False: 0}, set()

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            counts[torch.is_grad_enabled()] += inputs[0].numel()
            models.add(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        action()
    return counts[True], counts[False], len(models)


@pytest.mark.slow
def test_one_reference_pass_serves_every_trial_and_group_with_one_model(tiny, tmp_path):
    job = local.make_job(tiny(), tmp_path, {"task": "dpo"}, TRAIN_ROWS, [])
    first, second = Worker(job, Listener()), Worker(job, listener := Listener())
    for worker in (first, second):
        worker.job.load(job.spec)  # the start-up probe
    _, once, _ = embedded(lambda: first.do(Baseline()))
    for worker, beta in ((first, 0.1), (second, 0.2), (first, 0.3)):
        counts = embedded(lambda: local.train(job, worker, f"t{beta}", {"objective.beta": beta}))  # noqa: B023
        assert counts[1:] == (0, 1)
    assert once > 0 and not any("reference model" in note for note in listener.notes)


@pytest.mark.slow
def test_a_pairs_prompt_is_computed_once_however_small_the_budget(tiny, tmp_path):
    rows = [row | {"prompt": f"{index} " + "cat " * 50} for index, row in enumerate(TRAIN_ROWS[:4])]
    job = local.make_job(tiny(), tmp_path, {"task": "dpo", "compute.micro_batch_tokens": 8}, rows, [])
    tokenizer, worker = AutoTokenizer.from_pretrained(tiny()), Worker(job, Listener())
    worker.job.load(job.spec)
    halves = [
        (*formulas.halves(tokenizer, row), formulas.halves(tokenizer, row, "rejected")[1]) for row in rows
    ]
    trained, scored, _ = embedded(lambda: worker.do(Segment("t", {}, 1)))
    assert (
        sum(len(prompt) for prompt, _, _ in halves)
        < trained
        == scored
        <= sum(len(part) for parts in halves for part in parts)
    )


@pytest.mark.slow
def test_a_short_trial_precomputes_only_its_pairs_and_lost_logprobs_are_computed_again(tiny, tmp_path):
    job, listener = make_job("dpo", tiny(), tmp_path, {"train.max_steps": 1}), Listener()
    (worker := Worker(job, listener)).do(Baseline())
    whole = local.train(job, worker, "whole", {"train.max_steps": 4})
    assert re.findall(r"logprobs for (\d+) pairs", " ".join(listener.notes)) == ["11", "3"]
    worker.do(Segment("t", {"train.max_steps": 4}, 2))
    shutil.rmtree(tmp_path / "reference")
    local.assert_same_training(local.train(job, params={"train.max_steps": 4}), whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "grpo with kl"])
def test_the_reference_is_the_starting_adapter(tiny, tmp_path, name):
    local.train(first := local.make_job(tiny(), tmp_path / "sft", {"train.lr": 0.05}))
    job = make_job(name, tiny(), tmp_path / "next", {"model.adapter": str(weights_folder(first))})
    Worker(job, Listener()).do(Segment("t", {}, 1))
    measured = local.column(local.train(job), "train_reward_margin" if name == "dpo" else "train_kl")
    assert abs(measured[0]) < 1e-5 < abs(measured[2])


def test_a_trial_in_memory_makes_way_for_the_reference_model_and_goes_on_unchanged(tiny, tmp_path):
    whole = local.train(make_job("dpo", tiny(), tmp_path / "whole"))
    worker = Worker(make_job("dpo", tiny(), tmp_path / "segments"), listener := Listener())
    worker.do(Segment("t", {}, 1))
    local.assert_same_training(worker.do(Segment("t", {}, 4)).history, whole)
    assert listener.steps == [1, 2, 3, 4]
    assert re.findall(r"logprobs for (\d+) pairs", " ".join(listener.notes)) == ["11", "3"]
