"""Compares a job of the default rows with the plain loop."""

import json

import torch

from tests.support import local, plain
from tests.support.local import EVAL_ROWS, TRAIN_ROWS, column

BATCHES = [TRAIN_ROWS[:4], TRAIN_ROWS[4:]] * 2
_TARGETS = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern", "fan_in_fan_out")


def assert_equals_plain_loop(job, history, model=None, **lora):
    """The plain loop trains `model`, or else the job's. `lora` goes to PEFT."""
    if job.spec.lora:
        saved = json.loads((local.weights_folder(job) / "adapter_config.json").read_text())
        lora |= {"r": 3, "lora_alpha": 6} | {key: saved[key] for key in _TARGETS}
    model, rates = model or job.spec.model.name, column(history, "lr")
    expected = plain.train(model, BATCHES, rates, EVAL_ROWS, lora=lora, clip=0.3, weight_decay=0.1)
    for name in ("loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(column(history, name), column(expected, name), rtol=1e-5, atol=0)
    # At the same weights. Where a gradient happens to be near Adam's epsilon, its last bit, which depends on
    # the processor, moves two loops' weights apart, and their next gradients with them.
    for step, batch in enumerate(BATCHES, 1):
        weights = local.weights_folder(job, step=step - 1) if step > 1 else None
        wanted = plain.gradients(model, batch, weights, lora=lora, clip=0.3)
        local.assert_close_tensors(step_gradients(job, step), wanted)


def step_gradients(job, step):
    """A step's clipped gradients, recovered from how it moved Adam's first moments."""
    before = local.first_moments(job, step=step - 1) if step > 1 else {}
    now = local.first_moments(job, step=step)
    return {name: (now[name] - 0.9 * before.get(name, 0)) / 0.1 for name in now}
