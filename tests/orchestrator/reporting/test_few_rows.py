"""Intervals and ties are shown only from enough distinct prompts, and every early end is explained."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.inference.reports.base import format_interval
from orchestrator.inference.scoring import interval
from orchestrator.reporting.model_card import training_facts
from orchestrator.run_folder.folder import read_spec
from tests.orchestrator.reporting.test_reporting import TRIALS, made_up
from workers.storage import Folder


def shown(run):
    card = training_facts(read_spec(Folder(run.path)), run, run.best)
    return repr(run).removeprefix(run.path), run._repr_html_(), str(card)


@pytest.mark.parametrize(("rows", "is_enough"), [(2, False), (9, False), (10, True)])
def test_gaps_from_too_few_rows_are_stored_and_not_shown(tmp_path, rows, is_enough):
    run = made_up(tmp_path, [(rank, status, nll[:rows]) for rank, status, nll in TRIALS])
    terminal, html, card = shown(run)
    for words in ("gap to best", "tied", "95% intervals"):
        assert (words in terminal, words in html) == (is_enough, is_enough)
    assert [f"{rows} distinct held-out rows are too few" in text for text in (terminal, html, card)] == [
        not is_enough
    ] * 3
    assert run.to_pandas()["gap_low"].notna().any() == is_enough
    stored = json.loads((tmp_path / "result.json").read_text())
    assert stored["trials"][1]["gap"]["tied"] and run.to_dict() == stored


def test_rows_that_repeat_a_prompt_count_once_while_their_scores_are_there(tmp_path):
    run, file = made_up(tmp_path), Path(tmp_path, "trials/t001/eval.parquet")
    pq.write_table(pq.read_table(file).set_column(0, "prompt", pa.array(["a", "b"] * 25)), file)
    assert "gap to best" not in repr(run)
    file.unlink()
    assert "gap to best" in repr(run)
    assert "gap to best" not in repr(replace(run, data=replace(run.data, eval_rows=9)))


def test_an_evaluations_interval_from_too_few_prompts_is_only_in_its_json():
    few, enough = (interval(np.array([2.0, 1.0, 1.0, 3.0, 3.0]), prompts) for prompts in (9, 10))
    assert (format_interval(few), format_interval(enough)) == ("2.0000", "2.0000 (1.0000 to 3.0000)")
    assert asdict(few) == asdict(enough) == {"value": 2, "low": 1, "high": 3}


def test_only_the_early_ends_that_a_run_has_are_explained(tmp_path):
    run = made_up(tmp_path, TRIALS[:2])
    best, other, failed = run.trials
    assert "A trial marked" not in repr(run)
    ends = {
        "set aside": {"status": "stopped"},
        "cut short": {"cut_short": True},
        "diverged": {"status": "diverged"},
    }
    for label, end in ends.items():
        text = repr(replace(run, trials=[best, replace(other, **end), failed]))
        assert text.count("A trial marked") == 1 and f'A trial marked "{label}"' in text
