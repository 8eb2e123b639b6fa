"""Data sets on the Hub, through its real client."""

import bz2
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import orchestrator as orc
from orchestrator.run_folder.fingerprint import content_digests
from tests.support.previews import answers, refusal
from workers.data.sources import find_sources, list_sources
from workers.sections import Data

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
    fetched = {path.split("/", 6)[-1] for path in hub.paths if "/resolve/" in path}
    assert sorted(fetched - {"README.md", "dataset_infos.json"}) == read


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


def test_a_changed_data_set_has_other_contents_unless_it_is_pinned(hub):
    def digests(path):
        spec = orc.load_spec({"model": {"name": "a/b"}, "data": {"train": f"hf://datasets/{path}"}})
        return content_digests(spec, find_sources(spec.data))

    before, sha = digests("me/bare"), hub.commits["me/bare", "main"][0]
    hub.commit("me/bare", {"rows.csv": "prompt,completion\nq,new\n"})
    assert digests(f"me/bare@{sha}") == before != digests("me/bare")


SET = "hf://datasets/me/set"
ROW = {"prompt": "q", "completion": "a"}


def parquet(*rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), file := io.BytesIO())
    return file.getvalue()


def listed(train=SET, held_out=None):
    """The names of the training files, and the notes on them."""
    sources = [source for source in list_sources(Data(train=train, eval=held_out)) if not source.held_out]
    return [source.path.partition("/snapshots/")[2][41:] for source in sources], " ".join(sources[0].notes)


def rows(train=SET):
    return [record.parse() for source in list_sources(Data(train=train)) for record in source.records()]


@pytest.mark.parametrize(
    ("names", "read"),
    [
        (["rows.csv", "rows.jsonl", "rows.parquet"], "rows.parquet"),
        (["csv/train.csv", "json/train.jsonl", "parquet/train.parquet"], "parquet/train.parquet"),
        (["rows.json", "rows.jsonl"], "rows.jsonl"),
    ],
)
@pytest.mark.parametrize("folder", ["", "all/"])
def test_a_table_in_several_formats_is_read_once_and_the_others_are_named(hub, names, read, folder):
    contents = {"csv": "prompt,completion\nq,a\n", "jsonl": json.dumps(ROW), "json": json.dumps([ROW])}
    contents["parquet"] = parquet(ROW)
    hub.commit("me/set", {folder + name: contents[name.partition(".")[2]] for name in names})
    found, notes = listed(f"{SET}/{folder}")
    assert found == [folder + read] and all(name in notes for name in names if name != read)


@pytest.mark.parametrize(("folder", "path"), [("data", SET), ("data", f"{SET}/data"), ("v2", f"{SET}/v2")])
def test_shards_named_for_any_splits_are_kept_apart(hub, folder, path):
    tuning, kept_back = f"{folder}/tuning-00000-of-00001.csv", f"{folder}/kept_back-00000-of-00001.csv"
    hub.commit("me/set", files(tuning, kept_back))
    with pytest.raises(orc.InputError, match=r'no split "train"\. Set split to one of: kept_back, tuning'):
        listed(path)
    assert listed({"path": path, "split": "tuning"}) == ([tuning], "")


def test_a_shard_is_read_however_it_is_compressed_or_the_set_is_refused(hub):
    shards = {"train-0.jsonl": json.dumps(ROW), "train-1.jsonl.bz2": bz2.compress(b'{"prompt": "second"}')}
    hub.commit("me/set", shards)
    assert [row["prompt"] for row in rows()] == ["q", "second"]
    hub.commit("me/set", shards | {"train-2.jsonl.lz4": "…"})
    with pytest.raises(orc.InputError, match=r"has train-2\.jsonl\.lz4, which cannot be read"):
        rows()


def test_a_file_in_no_split_is_named(hub):
    hub.commit("me/set", files("train.csv", "test.csv", "more.csv"))
    found, notes = listed()
    assert found == ["train.csv"] and "without more.csv." in notes


def test_a_file_that_is_no_data_makes_no_split(hub):
    hub.commit("me/set", files("rows.csv", "dev_notes.pdf", "test.txt"))
    assert listed()[0] == ["rows.csv"]


def test_the_held_out_split_is_taken_out_of_a_glob(hub):
    assert listed("hf://datasets/me/named/data/*.csv")[0] == ["data/test-00.csv", "data/train-00.csv"]
    assert listed("hf://datasets/me/named/data/*.csv", "hf://datasets/me/named")[0] == ["data/train-00.csv"]
    with pytest.raises(orc.InputError, match=r"only files of data\.eval"):
        listed("hf://datasets/me/bare", {"path": "hf://datasets/me/bare", "split": "train"})


@pytest.mark.parametrize(("name", "cause"), [("mine.csv", "which its card lists"), ("*.csv", "has no file")])
def test_a_card_names_no_file_outside_its_data_set(hub, tmp_path, name, cause):
    (tmp_path / "mine.csv").write_text("prompt,completion\nq,a\n")
    card = f"---\nconfigs: [{{config_name: default, data_files: ['{tmp_path}/{name}']}}]\n---\n"
    hub.commit("me/set", files("rows.csv") | {"README.md": card})
    with pytest.raises(orc.InputError, match=cause):
        listed()


@pytest.mark.parametrize("header", ["configs: 3", "configs: [{data_files: a.csv}]", "configs: ["])
def test_a_damaged_card_is_refused_as_that(hub, header):
    commit = hub.commit("me/set", files("rows.csv") | {"README.md": f"---\n{header}\n---\n"})
    with pytest.raises(orc.InputError, match="has a card that cannot be read"):
        listed(f"{SET}@{commit}")


FEATURES = """
  features:
  - {name: price, dtype: float64}
  - {name: label, dtype: {class_label: {names: {'0': refund, '1': late_parcel}}}}
  - {name: tags, sequence: {class_label: {names: [old, new]}}}
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", "price,label\n1,1\n1,0\n1,-1\n"),
        ("train.csv", "price,label\n1,late_parcel\n1,refund\n1,2\n"),
        ("train.jsonl", '{"label": 1}\n{"label": 0}\n{"label": -1}\n'),
        ("train.parquet", parquet({"label": 1}, {"label": 0}, {"label": -1})),
    ],
    ids=["csv", "names", "jsonl", "parquet"],
)
def test_labels_that_the_card_declares_are_their_names(hub, name, content):
    hub.commit("me/set", {name: content, "README.md": f"---\ndataset_info:{FEATURES}---\n"})
    assert [row["label"] for row in rows()] == ["late_parcel", "refund", None]
    assert rows(f"{SET}/{name}") == rows()


def test_labels_are_those_of_the_files_own_configuration_and_other_cells_stay_as_written(hub, show):
    configs = "configs: [{config_name: a, data_dir: a}, {config_name: b, data_dir: b}]"
    row = '{"price": 1.10, "label": 1, "tags": [1, 0]}'
    card = f"---\n{configs}\ndataset_info:\n- config_name: b{FEATURES}---\n"
    hub.commit("me/set", {"a/train.jsonl": row, "b/train.jsonl": row, "README.md": card})
    assert rows(f"{SET}/a")[0]["label"] == rows({"path": SET, "config": "a"})[0]["label"] == 1
    assert rows(f"{SET}/b") == [{"price": 1.1, "label": "late_parcel", "tags": ["new", "old"]}]
    mapping = "data.format={prompt: '{tags}', completion: '{label} {price}'}"
    assert answers(show(None, f"data.train={{path: {SET}, config: b}}", mapping)) == ["late_parcel 1.10"]


@pytest.mark.parametrize("cause", ["offline", "unreachable"])
def test_a_cached_data_set_needs_no_network(hub, monkeypatch, cause):
    entry = {"path": "hf://datasets/me/listed", "config": "main"}
    online = listed(entry)
    if cause == "offline":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    else:
        hub.shutdown()
        hub.server_close()
    hub.paths.clear()
    assert listed(entry) == online == (NAMES[:2], "") and not hub.paths
    if cause == "offline":  # where the client does not wait to try again
        with pytest.raises(orc.InputError, match="cannot fetch"):
            listed(entry | {"split": "test"})
