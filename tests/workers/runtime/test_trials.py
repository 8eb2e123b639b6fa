"""Trials do not touch each other, and resuming is exact."""

import gc
import weakref

import pytest

from tests.support import local, plain
from tests.support import tiny as tiny_data
from tests.support.local import Listener, column, identical, make_job, tensors, weights_folder, without_times
from workers.contract.checkpoint import Checkpoints
from workers.contract.protocol import Baseline, GenerateSamples, Segment, has_diverged
from workers.runtime import job_context
from workers.runtime.worker import Worker
from workers.step.memory import exempt_imports_from_collection

KINDS = {
    "lora": {"lora.dropout": 0.2},
    "saved modules": {"lora.dropout": 0.2, "lora.modules_to_save": ["lm_head", "norm"]},
    "all weights": {"lora": None, "model.dropout": True},
}
RESUMABLE = {"data.shuffle": True, "train.batch_size": 5, "train.epochs": 3, "train.eval_every": "epoch"}
TWELVE_ROWS = tiny_data.rows(12)


@pytest.mark.slow
@pytest.mark.parametrize("settings", KINDS.values(), ids=KINDS)
def test_a_trial_after_others_equals_the_same_trial_alone(tiny, tmp_path, settings):
    alone = make_job(tiny(), tmp_path / "alone", settings)
    expected = local.train(alone)

    job = make_job(tiny(), tmp_path / "swept", settings)
    worker = Worker(job, Listener())
    base_loss = worker.do(Baseline()).scores["eval_loss"]
    other = {"train.clip": 0.001, "train.seed": 5} | ({"lora.r": 8} if job.spec.lora else {})
    local.train(job, worker, "other", other)
    worker.do(Segment("t", {}, 2))
    exploded = local.train(job, worker, "exploded", {"train.lr": 1e30, "train.clip": 0})
    history = local.train(job, worker)

    assert has_diverged(exploded[-1])
    assert without_times(history) == without_times(expected)
    assert identical(tensors(weights_folder(job)), tensors(weights_folder(alone)))
    assert not identical(tensors(weights_folder(job, "other")), tensors(weights_folder(alone)))
    assert worker.do(Baseline()).scores["eval_loss"] == base_loss


@pytest.mark.slow
def test_saved_modules_do_not_stay_in_the_base(tiny, tmp_path):
    job = make_job(tiny(), tmp_path)
    worker = Worker(job, Listener())
    base_loss = worker.do(Baseline()).scores["eval_loss"]
    local.train(job, worker, params={"lora.modules_to_save": ["lm_head"]})
    assert worker.do(Baseline()).scores["eval_loss"] == base_loss


@pytest.mark.parametrize("settings", KINDS.values(), ids=KINDS)
def test_a_trial_stopped_inside_its_second_epoch_resumes_bit_for_bit(tiny, tmp_path, settings):
    unbroken = make_job(tiny(), tmp_path / "unbroken", settings | RESUMABLE, TWELVE_ROWS)
    expected = local.train(unbroken)

    job = make_job(tiny(), tmp_path / "broken", settings | RESUMABLE, TWELVE_ROWS)
    assert Worker(job, Listener(stop_at=4)).do(Segment("t", {}, 9)).abandoned
    listener = Listener()
    history = local.train(job, Worker(job, listener))

    assert listener.steps == [5, 6, 7, 8, 9]
    assert without_times(history) == without_times(expected)
    assert identical(tensors(weights_folder(job)), tensors(weights_folder(unbroken)))
    assert column(history, "tokens")[:3] != column(history, "tokens")[3:6]  # each epoch has its own order


def test_a_resumed_worker_probes_the_starting_weights(tiny, tmp_path, monkeypatch):
    """Trained weights round differently, so a probe of them could choose another packing."""
    probed, choose = [], job_context.choose_forward_config

    def watched(engine, *settings):
        probed.append([parameter.sum().item() for parameter in engine.model.parameters()])
        return choose(engine, *settings)

    monkeypatch.setattr(job_context, "choose_forward_config", watched)
    job = make_job(tiny(), tmp_path)
    for until in (1, 2):
        Worker(job, Listener()).do(Segment("t", {}, until))
    assert probed[0] == probed[1]


@pytest.mark.slow
def test_lora_dropout_has_an_effect(tiny, tmp_path):
    off, on = (local.train(make_job(tiny(), tmp_path / str(p), {"lora.dropout": p})) for p in (0.0, 0.2))
    assert off[-1]["loss"] != on[-1]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", ["optimizer.safetensors", "weights/adapter_model.safetensors", "manifest.json"]
)
def test_a_cut_off_checkpoint_gives_way_to_the_one_before(tiny, tmp_path, file):
    job = make_job(tiny(), tmp_path, KINDS["lora"] | RESUMABLE, TWELVE_ROWS)
    local.train(job)
    expected = tensors(weights_folder(job))
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    damaged = local.checkpoint_folder(job) / file
    damaged.write_bytes(damaged.read_bytes()[:-40])

    listener = Listener()
    local.train(job, Worker(job, listener))
    assert listener.steps == [7, 8, 9]
    note, _packing = listener.notes
    assert "step 9" in note and file in note and "cut off" in note
    assert identical(tensors(weights_folder(job)), expected)


def test_a_segment_done_twice_is_trained_once(tiny, tmp_path):
    job, listener = make_job(tiny(), tmp_path), Listener()
    first = Worker(job, listener).do(Segment("t", {}, 2))
    assert Worker(job, listener).do(Segment("t", {}, 2)) == first
    assert listener.steps == [1, 2]


def test_a_group_does_not_continue_from_memory_that_another_has_overtaken(tiny, tmp_path):
    job, listener = make_job(tiny(), tmp_path), Listener()
    first, second = Worker(job, listener), Worker(job, listener)
    for worker, until in ((first, 1), (second, 3), (first, 4)):
        worker.do(Segment("t", {}, until))
    assert listener.steps == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_first_base_model_of_a_process_is_freed_for_the_next(tiny, tmp_path):
    exempt_imports_from_collection.cache_clear()
    job = make_job(tiny(), tmp_path / "first")
    worker = Worker(job, Listener())
    model = worker.job.base._idle
    model.cycle, first = [model], weakref.ref(model)  # as hooks make
    del model
    local.train(job, worker)
    assert first()
    worker.take(make_job(tiny("gpt2"), tmp_path / "next"), Listener())
    gc.collect()
    assert first() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "seconds", "saved"),
    [({}, 600, [4]), ({}, 0, [1, 2, 3, 4]), ({"train.checkpoint_every": 3}, 0, [3, 4])],
)
def test_checkpoints_follow_the_clock_unless_told_otherwise(
    tiny, tmp_path, monkeypatch, settings, seconds, saved
):
    monkeypatch.setattr("workers.training.loop.CHECKPOINT_SECONDS", seconds)
    job = make_job(tiny(), tmp_path, {"train.eval_every": 100} | settings)
    local.train(job)
    assert Checkpoints(job.trials / "t").steps() == saved


@pytest.mark.slow
def test_a_memorised_answer_is_generated_and_stops_by_itself(tiny, tmp_path):
    rows = tiny_data.rows(2)
    job = make_job(tiny(), tmp_path, {"lora": None, "train.max_steps": 40, "train.lr": 1e-2}, rows, rows)
    worker = Worker(job, Listener())
    local.train(job, worker)
    after = worker.do(GenerateSamples({}, str(weights_folder(job)))).samples
    assert after == [
        {"prompt": r["prompt"], "reference": r["completion"], "answer": r["completion"]} for r in rows
    ]
    assert worker.do(GenerateSamples({}, None)).samples != after


@pytest.mark.slow
def test_a_worker_that_has_served_other_jobs_equals_a_fresh_one(tiny, tmp_path):
    expected = local.train(make_job(tiny(), tmp_path / "alone", KINDS["lora"]))
    first = make_job(tiny("qwen3"), tmp_path / "first")
    worker = Worker(first, Listener())
    local.train(first, worker)
    others = [KINDS["all weights"] | {"model.dropout": False}, {"compute.activation_checkpointing": True}]
    for number, settings in enumerate([*others, KINDS["lora"]]):
        job = make_job(tiny(), tmp_path / str(number), settings)
        worker.take(job, Listener())
        history = local.train(job, worker)  # under the same trial id each time
    assert without_times(history) == without_times(expected)
    assert not worker.job.engine.model.get_decoder().gradient_checkpointing


@pytest.mark.slow
def test_a_trial_that_is_wrapped_up_is_evaluated_there_and_can_go_on(tiny, tmp_path):
    unbroken = make_job(tiny(), tmp_path / "unbroken", RESUMABLE, TWELVE_ROWS)
    local.train(unbroken)
    job = make_job(tiny(), tmp_path / "cut", RESUMABLE, TWELVE_ROWS)
    outcome = Worker(job, Listener(stop_at=2, order="wrap up")).do(Segment("t", {}, 3))
    assert not outcome.abandoned
    reloaded = plain.saved_loss(weights_folder(job), local.EVAL_ROWS, tiny())
    assert column(outcome.history, "eval_loss") == [pytest.approx(reloaded, rel=1e-5)]
    local.train(job)
    assert identical(tensors(weights_folder(job)), tensors(weights_folder(unbroken)))
