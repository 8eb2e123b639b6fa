"""Other tools' keys in a spec, several faults at once, and the table behind both."""

import os
import re
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.specs.keys import fields, suggestion
from orchestrator.specs.peers import CARRIED, NOT_NEEDED, options_by_name
from orchestrator.specs.peers.option import Unsupported
from tests.support.option_table import START, option_tables

PAGE = Path(__file__).parents[3] / "docs/switching.md"
JOB = {"model": {"name": "a/b"}, "data": {"train": "rows.csv"}}


def faults(spec=JOB, overrides=None):
    with pytest.raises(orc.InputError) as caught:
        orc.load_spec(spec, overrides)
    return str(caught.value).splitlines()


@pytest.mark.parametrize("section", ["", "train.", "tracking.", "sweep."])
@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("eval_steps", "train.eval_every"),
        ("eval_step", "train.eval_every"),
        ("gradient_checkpointing", "compute.activation_checkpointing"),
        ("micro_batch_size", "train.batch_size"),
        ("num_samples", "sweep.trials"),
        ("use_tensorboard", "tracking.report_to"),
    ],
)
def test_a_peers_key_gets_its_counterpart_in_any_section(section, name, ours):
    (line,) = faults(overrides={section + name: 1})
    assert re.findall(r"Did you mean (.*?)\?", line) == [ours]


@pytest.mark.parametrize(
    ("key", "answer"),
    [
        ("train.report_to", "Did you mean tracking.report_to?"),
        ("data.num_samples", "Did you mean data.max_rows?"),
        ("adapter", "Did you mean lora?"),
        ("train.logging_steps", "It is not needed"),
        ("train.adam_epsilon", "It has no counterpart"),
        ("train.cooldown_steps", "Use one of: lr, "),
        ("train.max_step", "Did you mean train.max_steps?"),
        ("train.wieght_decay", "Did you mean train.weight_decay?"),
        ("lora.alfa", "Did you mean lora.alpha?"),
    ],
)
def test_only_a_typo_gets_a_key_that_looks_alike(key, answer):
    assert answer in faults(overrides={key: 1})[0]


def test_no_key_in_the_table_gets_a_lookalike():
    known = list(fields())
    for name, (option, *_) in options_by_name().items():
        same = {key for key in known if key.rpartition(".")[2] == name}
        if "." not in name and "*" not in name and not same:
            meant = re.findall(r"Did you mean (.*?)\?", suggestion(f"train.{name}", known))
            assert meant == ([] if isinstance(option, Unsupported) else option.ours.split()), name
    assert {row.ours for row in (*CARRIED, *NOT_NEEDED)} - {""} <= set(known)


def test_all_bad_keys_are_reported_at_once_with_their_lines(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        "model: {name: a/b}\n"
        "data: {train: [{path: a.csv, shar: 1}, {path: b.csv, field_messages: x}]}\n"
        "lora: {r: 0}\n"
        "train: {lr: fast, eval_steps: 5}\n"
    )
    assert sorted(re.search(r"line (\d): (\S+)", line).groups() for line in faults(path)) == [
        ("2", "data.train.field_messages"),
        ("2", "data.train.shar"),
        ("3", "lora.r"),
        ("4", "train.eval_steps"),
        ("4", "train.lr"),
    ]


def test_broken_rules_are_reported_at_once_too():
    assert len(faults(overrides={"tracking.alias": "best", "objective.beta": 0.1})) == 2
    assert len(faults(overrides={"sweep.space": {"learning_rate": [1], "train.lr": [-1]}})) == 2


def test_a_key_that_is_missing_for_a_typo_is_one_fault():
    assert len(faults({"model": {"name": "a/b"}, "dta": {"train": "rows.csv"}})) == 1
    assert len(faults({"model": {"name": "a/b"}, "lroa": {}})) == 2


def test_another_tools_whole_file_is_pointed_to_the_import():
    theirs = {"base_model": "a/b", "sequence_len": 8, "lora_r": 8, "micro_batch_size": 1}
    assert "init --from" in faults(theirs)[-1]
    assert "init --from" not in faults(JOB | {"lora_r": 8})[-1]


def test_the_manuals_tables_are_those_of_the_code():
    """WRITE_TABLE=1 rewrites them."""
    if os.environ.get("WRITE_TABLE"):
        PAGE.write_text(PAGE.read_text("utf-8").partition(START)[0] + option_tables(), "utf-8")
    assert PAGE.read_text("utf-8").endswith(option_tables())
