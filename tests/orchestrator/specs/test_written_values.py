"""Dates and tags stay as they were typed, and a range is never written out."""

import datetime
import tracemalloc

import pytest

import orchestrator as orc
from orchestrator.specs import parse_overrides
from orchestrator.sweep.search import propose

MINIMAL = {"model": {"name": "org/model"}, "data": {"train": "a.csv"}}


@pytest.mark.parametrize("text", ["2031-05-06", "2031-05-06T07:08:09Z", "2031-13-45", "2.10", "007", "true"])
def test_a_tag_is_as_typed_wherever_it_is_set(tmp_path, text):
    (file := tmp_path / "job.yaml").write_text(
        f"model: {{name: org/model}}\ndata: {{train: a.csv}}\ntracking:\n  tags:\n    a: {text}\n"
    )
    assert orc.load_spec(file).tracking.tags == {"a": text}
    for override in (f"tracking.tags.a={text}", f"tracking.tags={{a: {text}}}"):
        assert orc.load_spec(MINIMAL, parse_overrides([override])).tracking.tags == {"a": text}


def test_a_date_is_text_under_any_key():
    overrides = parse_overrides(
        ["data.train=2031-05-06", "model.chat_template_kwargs={day: 2031-05-06, n: 1}"]
    )
    spec = orc.load_spec(MINIMAL, overrides | {"tracking.tags.day": datetime.date(2031, 5, 6)})
    assert spec.data.train.endswith("/2031-05-06") and spec.tracking.tags == {"day": "2031-05-06"}
    assert spec.model.chat_template_kwargs == {"day": "2031-05-06", "n": 1}


def grid_of(high):
    space = {"train.seed": {"int": [0, high]}, "lora.r": [4, 8]}
    return orc.load_spec(MINIMAL | {"sweep": {"search": "grid", "trials": 3, "space": space}})


def test_a_grid_over_a_large_range_is_not_built():
    spec = grid_of(10**6)
    tracemalloc.start()
    first, peak = propose(spec, []), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first == {"train.seed": 0, "lora.r": 4} and peak < 5e6
    assert propose(grid_of(2**40), []) == first
    with pytest.raises(orc.InputError, match="Narrow it"):
        grid_of(2**63 - 1)
