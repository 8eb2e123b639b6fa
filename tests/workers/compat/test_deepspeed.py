"""Each test fails if DeepSpeed, or transformers' support for it, changes an internal that we use."""

import inspect
import sys

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations import is_deepspeed_zero3_enabled

from tests.support.warm_ranks import WarmRanks
from workers.compat.deepspeed import (
    allocate_adam_state,
    cast_parameter,
    full_shape,
    is_partitioned,
    local_shard,
)
from workers.engine import Strategy
from workers.engine.zero import deepspeed_accelerator
from workers.sections import Compute

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed needs Linux")]


@pytest.fixture(scope="module")
def ranks():
    yield (ranks := WarmRanks())
    ranks.stop()


def on_cpus(stage):
    return deepspeed_accelerator(stage, offload=False, use_gpu=False, dtype=torch.float32)


def check_no_kernel():
    on_cpus(2)
    from deepspeed.accelerator import get_accelerator
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.ops import __compatible_ops__

    assert "__compatible_ops__" in inspect.getsource(build_shm_op)
    assert __compatible_ops__[get_accelerator().create_op_builder("ShareMemCommBuilder").NAME] is False


def test_the_shared_memory_kernel_is_not_compiled(ranks):
    ranks.run(check_no_kernel)


def check_loading(folder, tied):
    strategy = Strategy(Compute(strategy="zero3", workers=2), use_gpu=False, dtype=torch.float32)
    assert not is_deepspeed_zero3_enabled()
    whole = AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
    assert not is_partitioned(whole) and local_shard(whole) is whole
    with strategy.loading(trains_base=False):
        model = AutoModelForCausalLM.from_pretrained(folder)
    assert not is_deepspeed_zero3_enabled()
    head = model.lm_head.weight
    assert (head is model.get_input_embeddings().weight) == tied
    assert is_partitioned(head) and head.numel() == 0 and full_shape(head) == whole.shape
    assert torch.equal(local_shard(head), whole.flatten().chunk(2)[strategy.ranks.rank])
    cast_parameter(head, torch.bfloat16)
    assert head.dtype == local_shard(head).dtype == torch.bfloat16


@pytest.mark.parametrize(("architecture", "tied"), [("tied", True), ("tied_in_name", False)])
def test_zero3_partitions_while_loading_and_ties_only_equal_weights(ranks, tiny, architecture, tied):
    ranks.run(check_loading, tiny(architecture), tied)


def check_moments(stage):
    accelerator = on_cpus(stage)
    from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state

    layer = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW([{"params": [layer.weight]}, {"params": [layer.bias]}], betas=(0.5, 0.5))
    engine, _ = accelerator.prepare(layer, optimizer)
    allocate_adam_state(engine, steps=3)
    for parameter in layer.parameters():
        safe_set_full_optimizer_state(parameter, torch.ones(full_shape(parameter)), "exp_avg")
    accelerator.backward(engine(torch.ones(1, 4)).sum() * 0)
    assert [int(state["step"]) for state in optimizer.state.values()] == [4, 4]
    for parameter in layer.parameters():
        assert (safe_get_full_optimizer_state(parameter, "exp_avg") == 0.5).all()


@pytest.mark.parametrize("stage", [2, 3])
def test_moments_that_are_set_before_the_first_step_are_used_in_it(ranks, stage):
    ranks.run(check_moments, stage)
