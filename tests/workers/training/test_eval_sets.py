"""A worker scores `eval.sets` as a plain loop would, and trains as it would without them."""

from operator import itemgetter

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import local, plain, tasks
from tests.support import tiny as tiny_data
from tests.support.eval_sets import LONG_ROW, ROWS, with_sets, without_sets
from tests.support.local import Listener, make_job, tensors, weights_folder
from tests.support.overflowing import overflowing, without_bf16
from tests.support.scarce import room_for
from workers.contract.protocol import Baseline, Segment, has_diverged, kept_record
from workers.runtime.worker import Worker

CHAT = "eval_chat_loss"
RARE_ROWS = [{"prompt": "a\tb", "completion": "red"}]


def rare_token():
    (token,) = tiny_data.tokenizer().encode("\t", add_special_tokens=False)
    return token


def assert_trains_alike(job, **sets):
    """Returns the history with the sets."""
    alone, history = local.train(job, trial="alone"), local.train(with_sets(job, **sets))
    assert without_sets(history) == local.without_times(alone)
    assert local.identical(tensors(weights_folder(job)), tensors(weights_folder(job, "alone")))
    return history


def test_a_set_has_the_plain_loss_at_each_evaluation_and_changes_no_byte(tiny, tmp_path):
    job = make_job(tiny(), tmp_path, {"data.system": "sun", "lora.dropout": 0.2, "train.eval_every": 2})
    history = assert_trains_alike(job, chat=(rows := [*ROWS, LONG_ROW]))
    assert [record["step"] for record in history if CHAT in record] == [2, 4]
    for record in history[1::2]:
        weights = weights_folder(job, step=record["step"])
        assert record[CHAT] == pytest.approx(plain.saved_loss(weights, rows, tiny()), rel=1e-5)
    with_system = [row | {"system": "sun"} for row in rows]
    assert history[-1][CHAT] != pytest.approx(plain.saved_loss(weights, with_system, tiny()), rel=1e-5)


@pytest.mark.parametrize(
    "task",
    ["dpo", *(pytest.param(name, marks=pytest.mark.acceptance) for name in ("grpo", "continued", "hybrid"))],
)
def test_a_set_is_supervised_rows_under_any_objective(tiny, tmp_path, task):
    job = tasks.make_job(task, tiny(), tmp_path, {"train.max_steps": 2})
    history = assert_trains_alike(job, chat=ROWS)
    assert history[-1][CHAT] == pytest.approx(plain.saved_loss(weights_folder(job), ROWS, tiny()), rel=1e-5)


def test_a_row_beyond_the_probed_length_is_not_packed_with_others(tiny, tmp_path):
    short = [{"prompt": str(number), "completion": "red"} for number in range(2)]
    job = make_job(model := tiny("longrope"), tmp_path, train=short, held_out=short)
    assert job.longest <= 24  # where this model switches how it encodes positions
    rows = [*short, LONG_ROW]
    scores = Worker(with_sets(job, chat=rows), Listener()).do(Baseline()).scores
    assert scores[CHAT] == pytest.approx(plain.saved_loss(model, rows), rel=1e-6)


def test_a_loss_that_is_not_finite_is_left_out_unless_it_decides(tiny, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    model.get_input_embeddings().weight.data[rare_token()] = torch.nan
    model.save_pretrained(tmp_path / "model")
    tiny_data.tokenizer().save_pretrained(tmp_path / "model")
    job = make_job(str(tmp_path / "model"), tmp_path, {"train.max_steps": 1})
    (record,) = local.train(with_sets(job, chat=RARE_ROWS, sound=ROWS))
    assert not has_diverged(record) and CHAT not in record and record["eval_sound_loss"] > 0
    job = make_job(job.spec.model.name, tmp_path, {"train.max_steps": 1, "sweep": {"metric": CHAT}})
    assert has_diverged(local.train(with_sets(job, chat=RARE_ROWS), trial="deciding")[-1])


@pytest.mark.acceptance
def test_a_set_that_overflows_fp16_does_not_move_the_trial_to_fp32(tiny, tmp_path, monkeypatch):
    without_bf16(monkeypatch)
    job = make_job(overflowing(tiny(), tmp_path / "model", rare_token()), tmp_path)
    assert CHAT not in assert_trains_alike(job, chat=RARE_ROWS)[-1]
    assert CHAT in local.train(with_sets(job, chat=ROWS), trial="sound")[-1]


def test_running_out_of_memory_on_a_set_shrinks_no_training_step(tiny, tmp_path):
    job = make_job(tiny(), tmp_path, {"train.max_steps": 1}, held_out=local.EVAL_ROWS[:1])
    worker = Worker(with_sets(job, chat=tiny_data.rows(12, start=4)), listener := Listener())
    worker.do(Baseline())
    limits = worker.job.load(job.spec).limits
    with room_for(job.longest + 10, "evaluating"):
        (record,) = local.train(job, worker)
    assert CHAT in record and any("Out of memory" in note for note in listener.notes)
    assert worker.job.trial.runner.limits == limits


def test_a_set_chooses_the_kept_step_only_when_asked_and_also_after_a_resume(tiny, tmp_path):
    settings = {"train.eval_every": 2, "train.max_steps": 6, "train.lr": 0.03, "train.select": "best"}
    foreign = [{"prompt": str(number), "completion": "QXZ#@%&JK=~^" * 9} for number in range(2)]
    job = with_sets(make_job(tiny(), tmp_path, settings), chat=foreign)
    Worker(job, Listener()).do(Segment("t", {}, 2))
    history = local.train(job)
    asked = job.spec.with_params({"sweep": {"metric": CHAT}})
    best = {name: min(history[1::2], key=itemgetter(name)) for name in ("eval_loss", CHAT)}
    assert kept_record(history, job.spec) == best["eval_loss"] != best[CHAT] == kept_record(history, asked)
