"""Experts with a factored update give PEFT's outputs and gradients, and keep no copy of their weights."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.integrations import moe

from workers.compat import low_rank
from workers.compat.low_rank import LowRankSum
from workers.engine.base import fuse_layers

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def outputs(model):
    """The logits, the gradients, and the bytes of all stack-sized copies that the backward pass is given."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    shapes = {tuple(sorted(weight.shape)) for weight in model.parameters() if weight.ndim == 3}
    copies = []

    def watch(tensor):
        if tuple(sorted(tensor.shape)) in shapes and tensor.untyped_storage().data_ptr() not in weights:
            copies.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
        logits = model(input_ids=torch.arange(20, 31)[None]).logits
    logits.square().sum().backward()
    return logits, [weight.grad for weight in model.parameters() if weight.requires_grad], sum(copies)


@pytest.mark.parametrize(
    ("architecture", "implementation"),
    [
        *((name, kind) for name in ("mixtral", "gpt_oss") for kind in ("grouped_mm", "batched_mm", "eager")),
        ("mixtral", "fallback"),  # on a GPU that has no grouped matmul
        ("llama4_text", "eager"),
    ],
)
def test_it_equals_pefts_sum_without_forming_it(tiny, monkeypatch, architecture, implementation):
    if implementation == "fallback":
        monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *_: False)
        implementation = "grouped_mm"
    base = AutoModelForCausalLM.from_pretrained(tiny(architecture), experts_implementation=implementation)
    config = LoraConfig(r=3, target_modules=[], target_parameters=STACKS, init_lora_weights=False)
    torch.manual_seed(0)
    summed = get_peft_model(base, config)
    fuse_layers(factored := copy.deepcopy(summed))
    monkeypatch.setattr(low_rank, "_summed", None)
    *expected, copied = outputs(summed)
    *found, still_copied = outputs(factored)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert still_copied == 0 and (copied or implementation != "grouped_mm")


def test_an_unforeseen_operation_gets_the_sum():
    base, left, right = torch.randn(2, 4, 6), torch.randn(2, 4, 3, requires_grad=True), torch.randn(2, 3, 6)
    lazy, real = LowRankSum.aligned(base, left, right), base + left @ right
    for operation in (
        lambda w: 2 * w,
        lambda w: w[:, 1],
        lambda w: w.mT,
        lambda w: torch.cat([w, w]),
        lambda w: torch.ones(4).matmul(w),
    ):
        torch.testing.assert_close(operation(lazy), operation(real))
        assert operation(lazy).requires_grad
    with torch.no_grad():
        torch.bmm(x := torch.randn(2, 5, 4), lazy, out=(written := torch.empty(0)))
    torch.testing.assert_close(written, x @ real)


def test_a_partitioned_stack_is_not_kept_between_the_passes():
    """ZeRO-3 takes a parameter's data away after the forward pass, and gathers it again for the backward."""
    stack, left, right = torch.randn(2, 4, 8), torch.randn(2, 4, 3), torch.randn(2, 3, 8)
    stack.ds_tensor, x = None, torch.randn(2, 5, 8, requires_grad=True)
    output = torch.bmm(x, LowRankSum.aligned(stack, left, right).transpose(-2, -1))
    stack.data = torch.randn(2, 4, 8)
    output.sum().backward()
    torch.testing.assert_close(x.grad, torch.ones(2, 5, 4) @ (stack + left @ right))
