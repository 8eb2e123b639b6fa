"""The workers on a GPU. Needs neither Ray, MLflow nor downloads."""

import importlib.util

import pytest
import torch

from tests.support import local, plain
from tests.support.local import EVAL_ROWS, Listener, make_job
from tests.support.processes import on_ranks
from workers.protocol import Segment
from workers.worker import Worker

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

NO_DEEPSPEED = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")


def train_with_a_restart(job):
    listener = Listener()
    worker = Worker(job, listener)
    worker.do(Segment("t", {}, 2))
    worker.do(Segment("other", {}, 1))  # so that "t" comes back from its checkpoint
    return local.train(job, worker), listener.notes, torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(
    ("architecture", "settings", "rtol"),
    [
        ("llama", {"model.dtype": "fp32"}, 1e-5),
        ("gemma3", {"model.dtype": "fp32", "compute.activation_checkpointing": True}, 1e-5),
        ("gemma2", {"model.dtype": "fp32", "data.system": "one two three " * 40}, 1e-5),
        ("llama", {"data.system": "one two three " * 40}, 0.05),
        ("llama", {}, 0.05),
        ("llama", {"model.dtype": "fp16"}, 0.05),
        ("tied", {"lora": None}, 0.05),
        pytest.param("llama", {"compute.strategy": "zero3"}, 0.05, marks=NO_DEEPSPEED),
        pytest.param("llama", {"compute.strategy": "zero3", "model.dtype": "fp16"}, 0.05, marks=NO_DEEPSPEED),
    ],
    ids=str,
)
def test_training_on_a_gpu_follows_the_cpu(tiny, tmp_path, architecture, settings, rtol):
    job = make_job(tiny(architecture), tmp_path / "gpu", settings, use_gpu=True)
    # In a process of its own, since Accelerate keeps one device for a process's life.
    history, notes, memory = on_ranks(train_with_a_restart, tmp_path, job, count=1, backend="nccl")
    on_cpu = make_job(tiny(architecture), tmp_path / "cpu", settings | {"model.dtype": "fp32", "compute": {}})
    local.assert_same_training(history, local.train(on_cpu), rtol)
    assert memory > 0 and [note[:14] for note in notes] == ["Packing: tree."]
    rows = [row | {"system": settings.get("data.system")} for row in EVAL_ROWS]
    reloaded = plain.saved_loss(local.weights_folder(job), rows, tiny(architecture))
    assert reloaded == pytest.approx(history[-1]["eval_loss"], rel=rtol)
