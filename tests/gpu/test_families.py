"""Every family trains on a GPU as it does on a CPU, by the same route."""

import pytest

from tests.support import local
from tests.support.families import FAMILIES
from tests.support.local import Listener, make_job
from tests.support.processes import on_ranks
from tests.support.tiny import save_model
from workers.runtime.worker import Worker


def train(job):
    """Returns the history and the packing."""
    listener = Listener()
    history = local.train(job, Worker(job, listener))
    (note,) = (note for note in listener.notes if note.startswith("Packing:"))
    return history, note.split()[1][:-1]


def train_each(jobs):
    return list(map(train, jobs))


@pytest.mark.parametrize("family", [*FAMILIES, "gemma2", "granite", "mamba", "recurrent_gemma", "longrope"])
def test_a_family_follows_the_cpu_in_full_and_half_precision(tiny, tmp_path, family):
    def job(dtype, use_gpu):
        folder = tmp_path / f"{dtype}-{use_gpu}"
        return make_job(tiny(family), folder, {"model.dtype": dtype}, use_gpu=use_gpu)

    expected, packing = train(job("fp32", use_gpu=False))
    jobs = [job("fp32", use_gpu=True), job("bf16", use_gpu=True)]
    (full, full_packing), (half, half_packing) = on_ranks(train_each, tmp_path, jobs, count=1, backend="nccl")
    assert full_packing == half_packing == packing
    local.assert_same_training(full, expected, 1e-4)
    # Losses only, since rounding sends a few tokens to other experts, whose gradients then differ.
    assert local.column(half, "loss") == pytest.approx(local.column(expected, "loss"), rel=0.02)


@pytest.mark.parametrize(
    ("family", "count"), [("qwen3_moe", "num_experts"), ("gpt_oss", "num_local_experts")]
)
def test_an_expert_without_tokens_gets_no_gradient(tmp_path, family, count):
    model = save_model(family, tmp_path / "model", **{count: 256})
    job = make_job(model, tmp_path, {"train.max_steps": 1, "lora.experts": 1}, use_gpu=True)
    on_ranks(train, tmp_path, job, count=1, backend="nccl")
    moments = [
        value for name, value in local.first_moments(job).items() if "experts" in name and "_B" in name
    ]
    assert moments and all(value.isfinite().all() for value in moments)
    assert all(0 < value.any(0).sum() < 256 for value in moments)  # a column for each expert
