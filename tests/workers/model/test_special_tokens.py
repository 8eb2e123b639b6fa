"""New tokens are trained and saved, and nothing else in the embeddings is."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import local, plain
from tests.support import tiny as tiny_data
from tests.support.local import EVAL_ROWS, Listener, make_job, tensors, weights_folder
from tests.support.tiny import VOCABULARY
from workers.contract.protocol import Baseline, Segment
from workers.errors import InputError
from workers.model.pretrained import load_tokenizer
from workers.runtime.worker import Worker
from workers.sections import Model

SPARE = VOCABULARY - len(tiny_data.tokenizer())  # rows that the models have beyond their tokenizer's
IN_SPARE_ROWS = {"model.chat_template": "chatml", "model.special_tokens": ["<sku>"]}
CHATML = IN_SPARE_ROWS | {"model.special_tokens": ["<sku>", *(f"<{n}>" for n in range(SPARE))]}
ROWS = [{"prompt": "cat", "completion": "red<sku>"}, {"prompt": "dog", "completion": "one two"}]


def published(job):
    """Copies the last weights and their tokenizer into one folder, as a finished run does."""
    folder = shutil.copytree(weights_folder(job), Path(job.spec.output, "adapter"))
    load_tokenizer(job.spec.model).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "tied"])
def test_a_memorised_completion_stops_by_itself_in_plain_peft(tiny, tmp_path, architecture):
    settings = {"train.max_steps": 60, "train.lr": 0.03, "lora.r": 8}
    job = make_job(tiny(architecture), tmp_path, CHATML | settings, train=ROWS, held_out=ROWS)
    local.train(job)
    model = AutoPeftModelForCausalLM.from_pretrained(folder := published(job))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert len(tokenizer) == VOCABULARY + 3
    for row in ROWS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True, return_tensors="pt"
        )
        completion = model.generate(**prompt, max_new_tokens=20, eos_token_id=tokenizer.eos_token_id)
        assert (
            tokenizer.decode(completion[0, prompt["input_ids"].shape[1] :])
            == row["completion"] + "<|im_end|>"
        )
    merged, base = model.merge_and_unload(), AutoModelForCausalLM.from_pretrained(tiny(architecture))
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        after, before = (getattr(m, layer)().weight[: VOCABULARY - SPARE] for m in (merged, base))
        assert torch.equal(after, before)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", CHATML),
        ("llama", IN_SPARE_ROWS),
        ("gpt2", CHATML),
        ("gemma3", CHATML),
        ("tied", CHATML | {"lora": None}),
        ("llama", CHATML | {"lora.modules_to_save": ["lm_head"]}),
        ("tied", {"model.special_tokens": ["<|end|>"]}),
    ],
    ids=["grown", "in spare rows", "gpt2", "gemma3", "all weights", "a whole head", "a known token"],
)
def test_saved_weights_give_the_reported_loss(tiny, tmp_path, architecture, settings):
    job = make_job(tiny(architecture), tmp_path, settings)
    reported = local.train(job)[-1]["eval_loss"]
    assert plain.saved_loss(published(job), EVAL_ROWS) == pytest.approx(reported, rel=1e-5)
    assert all(moment.any() for moment in local.first_moments(job).values())


@pytest.mark.slow
def test_a_resumed_trial_and_a_later_one_on_the_same_worker_are_identical(tiny, tmp_path):
    job = make_job(tiny("tied"), tmp_path, CHATML)
    worker = Worker(job, Listener())
    for trial in ("t", "later"):
        local.train(job, worker, trial)
    Worker(job, Listener()).do(Segment("resumed", {}, 1))
    local.train(job, trial="resumed")
    for trial in ("later", "resumed"):
        assert local.identical(tensors(weights_folder(job, trial)), tensors(weights_folder(job)))


@pytest.mark.slow
def test_a_warm_base_forgets_the_tokens_of_the_job_before(tiny, tmp_path):
    first, second = make_job(tiny(), tmp_path / "a", CHATML), make_job(tiny(), tmp_path / "b")
    local.train(first, worker := Worker(first, Listener()))
    worker.take(second, Listener())
    warm = local.train(second, worker, "warm")
    assert local.without_times(warm) == local.without_times(local.train(second))


def test_a_starting_adapter_brings_its_tokens_and_takes_no_more(tiny, tmp_path):
    first = make_job(tiny(), tmp_path / "a", CHATML)
    reported, adapter = local.train(first)[-1]["eval_loss"], str(published(first))
    job = make_job(tiny(), tmp_path / "b", {"model.adapter": adapter})
    assert Worker(job, Listener()).do(Baseline()).scores["eval_loss"] == reported
    assert local.train(job)[-1]["eval_loss"] == pytest.approx(
        plain.saved_loss(published(job), EVAL_ROWS), rel=1e-5
    )
    with pytest.raises(InputError, match="needs <new> to be trained"):
        load_tokenizer(Model(name=tiny(), adapter=adapter, special_tokens=["<new>"]))
