"""Data sets on the Hub, through its real client."""

import pytest

import orchestrator as orc
from orchestrator.run_folder.fingerprint import content_digests
from tests.support.previews import answers, refusal
from workers.data.sources import find_sources

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/a-*}, {split: test, path: main/b.csv}]
- {config_name: other, data_dir: other}
---
"""
NAMES = ["main/a-0.csv", "main/a-1.csv", "main/b.csv", "other/train.csv", "other/dev.csv", "other/test.csv"]


def files(*names):
    """Each one's answer is its name."""
    return {name: f"prompt,completion\nq,{name}\n" for name in names}


@pytest.fixture
def hub(hub):
    hub.commit("me/listed", files(*NAMES) | {"README.md": CARD})
    hub.commit("me/named", files("data/train-00.csv", "data/test-00.csv") | {"dataset_infos.json": "{}"})
    hub.commit("me/bare", files("rows.csv") | {"LICENSE.txt": "MIT"})
    return hub


@pytest.mark.parametrize(
    ("entry", "read"),
    [
        ("hf://datasets/me/bare", ["rows.csv"]),
        ("hf://datasets/me/named", ["data/train-00.csv"]),
        ("{path: hf://datasets/me/named, split: test}", ["data/test-00.csv"]),
        ("{path: hf://datasets/me/listed, config: main}", NAMES[:2]),
        ("{path: hf://datasets/me/listed, config: main, split: test}", ["main/b.csv"]),
        ("{path: hf://datasets/me/listed, config: other, split: validation}", ["other/dev.csv"]),
        ("hf://datasets/me/listed/main/b.csv", ["main/b.csv"]),
        ("hf://datasets/me/listed/other", ["other/train.csv"]),
        ("hf://datasets/me/listed/main/", NAMES[:3]),
        ("hf://datasets/me/listed/*/t*.csv", ["other/test.csv", "other/train.csv"]),
    ],
)
def test_only_the_files_of_the_configuration_and_the_split_are_fetched(hub, show, entry, read):
    assert answers(show(None, f"data.train={entry}")) == read
    assert sorted({path.split("/", 6)[-1] for path in hub.paths if "/resolve/" in path}) == read


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            "hf://datasets/me/listed",
            "several configurations. Write {path: …, config: …} with one of: main, other",
        ),
        ("{path: hf://datasets/me/bare, config: main}", 'has no configuration "main"'),
        ("{path: hf://datasets/me/named, split: dev}", 'no split "dev". Set split to one of: train, test'),
        ("hf://datasets/me/named/typo.csv", "matches no file"),
        ("hf://datasets/me/absent", "cannot fetch hf://datasets/me/absent"),
        ("hf://datasets/bare", "Write hf://datasets/owner/name"),
        ("{path: rows.csv, split: test}", "is for a path that starts with hf://datasets/"),
    ],
)
def test_a_wrong_name_is_refused_with_the_choices(hub, invoke, entry, message):
    assert message in refusal(invoke(None, f"data.train={entry}"))


def test_a_mistyped_path_is_not_looked_up_on_the_hub(hub, invoke):
    assert "me/bare does not exist" in refusal(invoke(None, name="me/bare"))
    assert hub.paths == []


def test_a_private_data_set_takes_the_token(hub, invoke, show, monkeypatch):
    hub.tokens["me/bare"] = "planted"
    assert "needs HF_TOKEN" in refusal(invoke(None, name="hf://datasets/me/bare"))
    monkeypatch.setenv("HF_TOKEN", "planted")
    assert answers(show(None, name="hf://datasets/me/bare")) == ["rows.csv"]


def test_held_out_rows_come_from_the_validation_split_or_else_the_test_split(hub):
    entries = [{"path": "hf://datasets/me/listed", "config": name} for name in ("main", "other")]
    spec = orc.load_spec({"model": {"name": "a/b"}, "data": {"train": entries[0], "eval": entries}})
    held_out = [source.path.rpartition("/")[2] for source in find_sources(spec.data) if source.held_out]
    assert held_out == ["b.csv", "dev.csv"]


def test_a_changed_data_set_is_another_run_unless_it_is_pinned(hub):
    def digests(path):
        spec = orc.load_spec({"model": {"name": "a/b"}, "data": {"train": f"hf://datasets/{path}"}})
        return content_digests(spec, find_sources(spec.data))

    before, sha = digests("me/bare"), hub.commits["me/bare", "main"][0]
    hub.commit("me/bare", {"rows.csv": "prompt,completion\nq,new\n"})
    assert digests(f"me/bare@{sha}") == before != digests("me/bare")
