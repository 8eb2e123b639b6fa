"""An adapter on experts computes the same in transformers' own loader, and merged."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import orchestrator as orc
from tests.support import plain
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from tests.support.local import EVAL_ROWS


@pytest.mark.acceptance
@pytest.mark.parametrize("architecture", ["mixtral", "glm4_moe", "llama4_text"])
def test_each_way_to_load_it_gets_the_reported_loss(tiny, tmp_path, architecture):
    run = finished_run(tiny(architecture), tmp_path, {"train.lr": 0.02, "lora.experts": 2})
    reported = pytest.approx(run.best.eval_loss, rel=1e-5)
    assert (
        plain.saved_loss(Path(orc.export(run, tmp_path / "merged", merge=True).path), EVAL_ROWS) == reported
    )
    model = AutoModelForCausalLM.from_pretrained(orc.export(run, tmp_path / "adapter").path).eval()
    with torch.no_grad():
        assert plain.mean_nll(model, tiny_data.tokenizer(), EVAL_ROWS).item() == reported
