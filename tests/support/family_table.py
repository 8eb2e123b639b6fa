"""Trains a tiny model of a family, checks it against transformers and PEFT, and says what was proven.

The result is the family's row in docs/models.md. With WRITE_TABLE=1, the row is written there.
"""

import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support import local, plain, tiny
from tests.support.families import FAMILIES
from tests.support.local import EVAL_ROWS, TRAIN_ROWS, Listener, column
from tests.support.yardstick import step_gradients
from workers.model.load import load_model
from workers.model.quantization.weight_bytes import parameter_bytes
from workers.runtime.worker import Worker

PAGE = Path(__file__).parents[2] / "docs/models.md"
TABLED = sorted([*FAMILIES, "jamba", "llama", "longrope", "mamba", "recurrent_gemma"])
TOLERANCE = 1e-4
SYSTEM = "one two three " * 8  # a shared prefix
# All else is as a user gets it. The default batch holds all the rows, so their order does not matter.
SETTINGS = {"data.system": SYSTEM, "train.max_steps": 3, "train.checkpoint_every": 1}
SETTINGS |= {"train.keep_checkpoints": 3, "train.eval_every": None}
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)\.")
_ROW = re.compile(r"^\| `(\w+)` \| `\w+` \|.*\n", re.MULTILINE)


def table_rows():
    return {row[1]: row[0] for row in _ROW.finditer(PAGE.read_text())}


def default_cells(family, model, folder):
    """Proves the cells that need no quantization."""
    job, listener = local.make_job(model, folder / "default", SETTINGS, defaults={}), Listener()
    history = local.train(job, Worker(job, listener))
    _assert_equals_plain_loop(job, history, _base(model))
    route = re.match(r"Packing: (\w+)", listener.notes[0])[1]
    return [f"`{family}`", f"`{type(_base(model)).__name__}`", f"`{route}`", _reloaded(job, history)]


def assert_row_is_proven(family, model, folder):
    cells = default_cells(family, model, folder)
    cells += [_quantized(model, folder / kind, kind) for kind in ("nf4", "int8")]
    row = f"| {' | '.join(cells)} |\n"
    if os.environ.get("WRITE_TABLE"):
        rows = "".join(line for _, line in sorted((table_rows() | {family: row}).items()))
        PAGE.write_text(re.sub(r"(\| `int8` \|\n[|-]+\n)", rf"\1{rows}", _ROW.sub("", PAGE.read_text())))
    assert table_rows().get(family) == row, "docs/models.md is stale. Run this test with WRITE_TABLE=1."


def _base(model):
    """Loads the checkpoint on the class that it names."""
    (name,) = transformers.AutoConfig.from_pretrained(model).architectures
    return getattr(transformers, name).from_pretrained(model)


def _loss(model, rows):
    return plain.mean_nll(model.eval(), tiny.tokenizer(), [row | {"system": SYSTEM} for row in rows])


def _assert_equals_plain_loop(job, history, base):
    config = LoraConfig.from_pretrained(local.weights_folder(job))
    config.inference_mode = False
    torch.manual_seed(0)
    model = get_peft_model(base, config)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), weight_decay=0)
    for step, record in enumerate(history, 1):
        (loss := _loss(model, TRAIN_ROWS)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        assert record["loss"] == pytest.approx(loss.item(), abs=TOLERANCE)
        assert record["grad_norm"] == pytest.approx(norm.item(), rel=TOLERANCE)
        wanted = {name: weight.grad for name, weight in trained.items()}
        assert all(gradient is not None for gradient in wanted.values())
        _assert_close_gradients(step_gradients(job, step), wanted)
        optimizer.param_groups[0]["lr"] = record["lr"]
        optimizer.step()
        optimizer.zero_grad()
        # Adam magnifies the last bit of a gradient that is near its epsilon, so go on from the same weights.
        model.load_adapter(local.weights_folder(job, step=step), "default", is_trainable=True)


def _assert_close_gradients(found, wanted):
    """Holds the whole gradient to the tolerance, and each tensor too.

    A tensor of under a hundredth of the whole is held to that size. A scan's decay has such gradients: they
    are differences of long sums, whose rounding depends on where its chunks begin.
    """
    assert found.keys() == wanted.keys()
    errors = {name: found[name] - wanted[name] for name in wanted}
    whole = torch.nn.utils.get_total_norm(wanted.values())
    assert torch.nn.utils.get_total_norm(errors.values()) <= TOLERANCE * whole
    for name, error in errors.items():
        assert error.norm() <= TOLERANCE * max(wanted[name].norm(), whole / 100), name


def _is_stack(name, weight):
    return weight.ndim == 3 and "experts" in name.split(".")


def _reloaded(job, history):
    """Checks the adapter in plain PEFT, and says what it does to the experts."""
    base, reported = _base(job.spec.model.name), column(history, "eval_loss")[-1]
    before = {name: weight.clone() for name, weight in base.named_parameters()}
    with torch.no_grad():
        base_loss = _loss(base, EVAL_ROWS).item()
        model = PeftModel.from_pretrained(base, local.weights_folder(job))
        loss = _loss(model, EVAL_ROWS).item()
    assert loss == pytest.approx(reported, abs=TOLERANCE)
    assert abs(loss - base_loss) > 10 * TOLERANCE
    after = dict(model.merge_and_unload().named_parameters())
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert not any(map(_ROUTER.search, changed))
    stacks = {name for name, weight in before.items() if _is_stack(name, weight)}
    assert stacks <= changed
    assert not stacks or any(map(_ROUTER.search, before))
    return "adapted" if stacks else "none"


@torch.no_grad()
def _matrix_of(layer):
    """Reads the weight that a linear layer computes with."""
    inputs = torch.eye(layer.in_features)
    return (layer(inputs) - layer(0 * inputs)).T.contiguous()


def _quantized(model, folder, kind):
    """Checks against the plain loop on the same rounded weights, and says what is held quantized."""
    job = local.make_job(model, folder, SETTINGS | {"model.quantization": kind}, defaults={})
    quantized, twin, rounded = load_model(job.spec.model, torch.float32), _base(model), set()
    for name, weight in twin.named_parameters():
        held, owner = quantized.get_parameter(name), quantized.get_submodule(name.rpartition(".")[0])
        if parameter_bytes(held, torch.float32) < weight.nbytes:
            values = held.detach().clone() if weight.ndim == 3 else _matrix_of(owner)
            # With AVX-512, bitsandbytes mixes up the scales of a layer that is not whole blocks wide.
            is_toy = kind == "nf4" and weight.ndim == 2 and weight.shape[1] % 64
            assert 0 < (values - weight).norm() < (1 if is_toy else 0.15) * weight.norm(), name
            weight.data = values
            rounded.add(name)
    stacks = {name for name, weight in twin.named_parameters() if _is_stack(name, weight)}
    assert stacks < rounded and not any(map(_ROUTER.search, rounded))
    _assert_equals_plain_loop(job, local.train(job), twin)
    return "yes, with experts" if stacks else "yes"
