"""The workers on a GPU. Needs neither Ray, MLflow nor downloads."""

import importlib.util

import pytest
import torch

from tests.support import local, plain, tiny_vision
from tests.support.local import EVAL_ROWS, Listener, make_job
from tests.support.processes import on_ranks
from workers.contract.protocol import Segment
from workers.runtime.worker import Worker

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
        ("llama", {"compute.activation_checkpointing": True}, 0.05),
        ("qwen3_moe", {}, 0.05),
        ("gpt2", {}, 0.05),
        ("tied", {"lora": None}, 0.05),
        pytest.param("llama", {"compute.strategy": "zero3"}, 0.05, marks=NO_DEEPSPEED),
        pytest.param("llama", {"compute.strategy": "zero3", "model.dtype": "fp16"}, 0.05, marks=NO_DEEPSPEED),
        pytest.param("llama", {"compute.strategy": "zero2"}, 0.05, marks=NO_DEEPSPEED),
        pytest.param("llama", {"compute": {"strategy": "zero2", "offload": True}}, 0.05, marks=NO_DEEPSPEED),
        pytest.param("llama", {"compute": {"strategy": "zero3", "offload": True}}, 0.05, marks=NO_DEEPSPEED),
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


def train_with_room_and_without(roomy, tight):
    worker, listener = Worker(roomy, Listener()), Listener()
    expected = local.train(roomy, worker)
    worker.take(tight, listener)
    torch.cuda.empty_cache()
    limit = (torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()) / 2
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    return expected, local.train(tight, worker), listener.notes


def test_running_out_of_gpu_memory_changes_no_result(tiny, tmp_path):
    rows = [{"prompt": f"{number} " + "one two three " * 300, "completion": "yes"} for number in range(128)]
    settings = {"model.dtype": "fp32", "train.batch_size": 128, "compute.micro_batch_tokens": 200_000}
    jobs = [make_job(tiny(), tmp_path / name, settings, rows, use_gpu=True) for name in ("roomy", "tight")]
    expected, history, notes = on_ranks(train_with_room_and_without, tmp_path, *jobs, count=1, backend="nccl")
    assert notes[1].startswith("Out of memory. Going on with micro-batches of at most")
    local.assert_same_training(history, expected)


@pytest.mark.parametrize(("dtype", "rtol"), [("fp32", 1e-3), ("auto", 0.05)])  # cuDNN convolves in TF32
@pytest.mark.parametrize("family", ["smolvlm", "qwen"])
def test_training_on_images_follows_the_cpu(seeing, tmp_path, family, dtype, rtol):
    def job(name, dtype):
        settings = {"vision": {"train": {"encoder": "lora", "connector": "full"}}, "model.dtype": dtype}
        rows = tiny_vision.TRAIN_ROWS, tiny_vision.EVAL_ROWS
        return make_job(seeing(family), tmp_path / name, settings, *rows, use_gpu=name == "gpu")

    history, _, memory = on_ranks(train_with_a_restart, tmp_path, job("gpu", dtype), count=1, backend="nccl")
    local.assert_same_training(history, local.train(job("cpu", "fp32")), rtol)
    assert memory > 0
