"""Training and resuming with images, against each model's own processor and forward pass."""

import re

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.support import formulas, local, plain_vision, tasks, tiny_vision
from tests.support.local import Listener, identical, tensors, weights_folder
from tests.support.tiny_vision import EVAL_ROWS, TRAIN_ROWS
from tests.support.yardstick import step_gradients
from workers.contract.protocol import Baseline, Segment
from workers.runtime.worker import Worker

FAMILIES = ["smolvlm", "qwen"]
CHOICES = {
    "the default": ({}, {"language"}),
    "lora on all": ({"vision.train": dict.fromkeys(["encoder", "connector"], "lora")}, None),
    "a whole connector beside lora": ({"vision.train.connector": "full"}, {"connector", "language"}),
    "the connector": (
        {"vision.train": {"connector": "full", "language": "frozen"}, "lora": None},
        {"connector"},
    ),
    "the encoder": ({"vision.train": {"encoder": "lora", "language": "frozen"}}, {"encoder"}),
    "the language model": ({"lora": None}, {"language"}),
    "all weights": ({"vision.train": dict.fromkeys(["encoder", "connector"], "full"), "lora": None}, None),
}


def make_job(model, folder, settings=None, train=TRAIN_ROWS, held_out=EVAL_ROWS):
    return local.make_job(model, folder, {"vision": {}} | (settings or {}), train, held_out)


def part_of(name):
    if re.search("connector|merger|projector", name):
        return "connector"
    return "encoder" if re.search("vision|visual", name) else "language"


def model_after(job, step):
    """Loads a checkpoint, with gradients for the weights that the job trains, and its processor."""
    model, config = plain_vision.load(str(weights_folder(job, step=step)))
    trained = local.first_moments(job)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained)
    return model, plain_vision.processor_of(job.spec.model.name, config)


def assert_step_follows(job, record, model, loss):
    loss.backward()
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-6 if job.spec.task == "grpo" else 0)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item()
    assert record["grad_norm"] == pytest.approx(norm, rel=1e-5) and norm > 0
    found = step_gradients(job, record["step"])
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:  # a key's bias has no effect, so its gradient is rounding alone
            wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            assert (found[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-7, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "choice"),
    [*((family, choice) for family in FAMILIES for choice in CHOICES), ("gemma", "all weights")],
)
def test_the_chosen_parts_follow_the_models_own_loss_and_no_other_changes(seeing, tmp_path, family, choice):
    settings, parts = CHOICES[choice]
    history = local.train(job := make_job(seeing(family), tmp_path, settings))
    base, config = plain_vision.load(seeing(family))
    first = plain_vision.mean_nll(base, plain_vision.processor_of(seeing(family), config), TRAIN_ROWS[:4])
    assert history[0]["loss"] == pytest.approx(first.item(), rel=1e-5)
    for record, rows in ((history[1], TRAIN_ROWS[4:]), (history[2], TRAIN_ROWS[:4])):
        model, processor = model_after(job, record["step"] - 1)
        assert_step_follows(job, record, model, plain_vision.mean_nll(model, processor, rows))

    model, processor = model_after(job, 4)
    held_out = plain_vision.mean_nll(model, processor, EVAL_ROWS).item()
    assert history[-1]["eval_loss"] == pytest.approx(held_out, rel=1e-5)
    after, before = (model.merge_and_unload() if job.spec.lora else model).state_dict(), base.state_dict()
    changed = {part_of(name) for name in before if not torch.equal(before[name], after[name])}
    assert changed == (parts or {"encoder", "connector", "language"})


@pytest.mark.slow
def test_the_plain_loop_tells_qwens_positions_from_a_plain_count(seeing):
    model, config = plain_vision.load(seeing("qwen"))
    given = plain_vision.inputs(plain_vision.processor_of(seeing("qwen"), config), TRAIN_ROWS[0])
    counted = torch.arange(given["input_ids"].shape[1])[None]
    assert model(**given, position_ids=counted).loss.item() != pytest.approx(
        model(**given).loss.item(), rel=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["hybrid", "dpo", "grpo with kl"])
def test_other_objectives_equal_their_definitions_with_images(seeing, tmp_path, family, name):
    job = make_job(seeing(family), tmp_path, tasks.SETTINGS[name] | {"train.max_steps": 3})
    record = local.train(job)[2]
    model, processor = model_after(job, 2)
    rows, tokenizer = (
        [plain_vision.with_halves(processor, row) for row in TRAIN_ROWS[:4]],
        processor.tokenizer,
    )
    policy, reference = (
        plain_vision.WithImages(source, processor, rows)
        for source in (model, plain_vision.load(seeing(family))[0])
    )
    if name == "dpo":
        loss = formulas.dpo(policy, reference, tokenizer, rows, 0.3)
    elif name == "hybrid":
        supervised = formulas.likelihood(
            policy, tokenizer, [row["halves"]["completion"] for row in rows], 0.1, 2.0, True
        )
        loss = 0.6 * supervised + 0.4 * formulas.self_critical(policy, tokenizer, rows, 3, 0.8, 7)
    else:
        loss = formulas.grpo(policy, reference, tokenizer, rows, 3, 3, 0.5, 0.8, 7)
    assert_step_follows(job, record, model, loss)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("choice", ["lora on all", "a whole connector beside lora", "the connector"])
def test_resuming_is_bit_for_bit(seeing, tmp_path, family, choice):
    settings = CHOICES[choice][0] | ({} if choice == "the connector" else {"lora.dropout": 0.2})
    job = make_job(seeing(family), tmp_path, settings)
    Worker(job, Listener()).do(Segment("broken", {}, 1))
    broken, unbroken = (local.train(job, trial=trial) for trial in ("broken", "unbroken"))
    assert local.without_times(broken)[1:] == local.without_times(unbroken)[1:]
    assert identical(tensors(weights_folder(job, "broken")), tensors(weights_folder(job, "unbroken")))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_activation_checkpointing_and_a_warm_worker_change_nothing(seeing, tmp_path, family):
    settings = CHOICES["lora on all"][0]
    other = settings | {"compute.activation_checkpointing": True, "compute.packing": "none"}
    job, lean = (make_job(seeing(family), tmp_path / str(len(keys)), keys) for keys in (settings, other))
    local.train(lean, worker := Worker(lean, Listener()), "earlier", {"lora.r": 5})
    local.assert_same_training(local.train(lean, worker), local.train(job))


def test_a_step_without_images_is_taken_when_only_the_connector_trains(seeing, tmp_path):
    job = make_job(
        seeing(), tmp_path, CHOICES["the connector"][0] | {"train.batch_size": 1, "train.epochs": 1}
    )
    norms = local.column(local.train(job), "grad_norm")
    assert [norm > 0 for norm in norms] == [bool(row["image"]) for row in TRAIN_ROWS]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_after_training_shuffled_images_make_the_held_out_loss_clearly_worse(seeing, tmp_path, family):
    settings = {"train.lr": 0.02, "train.epochs": 4, "train.eval_every": 99, "vision.train.connector": "full"}
    held_out = tiny_vision.coloured(8, seed=1)
    job = make_job(seeing(family), tmp_path, settings | {"lora.r": 8}, tiny_vision.coloured(32), held_out)
    loss = local.train(job)[-1]["eval_loss"]
    shuffled = [row | {"image": held_out[index - 1]["image"]} for index, row in enumerate(held_out)]
    assert plain_vision.saved_loss(weights_folder(job), shuffled, seeing(family)) > loss + 0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_qlora_quantizes_the_language_model_alone(seeing, tmp_path, kind):
    settings = CHOICES["a whole connector beside lora"][0]
    job = make_job(seeing("qwen"), tmp_path / kind, settings | {"model.quantization": kind})
    base = (worker := Worker(job, Listener())).job.base
    assert {part_of(name) for name, p in base._idle.named_parameters() if not p.is_floating_point()} == {
        "language"
    }
    quantized, exact = local.train(job, worker), local.train(make_job(seeing("qwen"), tmp_path, settings))
    local.assert_same_training(quantized, exact, rtol=0.3)
    assert quantized[0]["loss"] != exact[0]["loss"] and quantized[-1]["eval_loss"] < quantized[0]["eval_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["siglip", "clip"])
def test_a_new_connector_is_all_that_is_trained_between_two_models(tiny, seeing, tmp_path, encoder):
    job = make_job(tiny("tied"), tmp_path, {"vision.encoder": seeing(encoder), "lora": None})
    before = Worker(job, Listener()).do(Baseline()).scores["eval_loss"]
    Worker(job, Listener()).do(Segment("broken", {}, 1))
    history = local.train(job)
    local.train(job, trial="broken")
    assert identical(tensors(weights_folder(job, "broken")), tensors(weights_folder(job)))
    assert {part_of(name) for name in local.first_moments(job)} == {"connector"}
    assert history[-1]["eval_loss"] != before

    joined, _ = plain_vision.load(str(weights_folder(job)))
    assert type(joined).__name__ == "LlavaForConditionalGeneration"
    tower = AutoModel.from_pretrained(seeing(encoder)).vision_model
    assert identical(joined.model.vision_tower.state_dict(), tower.state_dict())
    ids = AutoTokenizer.from_pretrained(tiny())("red cat", return_tensors="pt").input_ids
    own = AutoModelForCausalLM.from_pretrained(tiny("tied"))(ids).logits
    torch.testing.assert_close(joined(ids).logits[..., : own.shape[-1]], own)
