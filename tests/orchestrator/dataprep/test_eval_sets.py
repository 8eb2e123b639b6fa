"""How `eval.sets` are written, read, checked and recognised again."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.dataprep.eval_sets import encode_sets, open_sets
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.driver.eval_sets import encode_missing_sets, store_sets
from orchestrator.driver.request import make_requests
from orchestrator.hub.paths import spec_without_paths
from orchestrator.jobs.bundle import SPECS, Bundle
from orchestrator.run_folder.folder import start_run
from orchestrator.specs.yaml_file import parse_overrides
from tests.support.eval_sets import LONG_ROW, ROWS
from tests.support.tiny import rows, write_jsonl
from workers.contract.eval_sets import find_sets
from workers.errors import InputError
from workers.storage import Folder


@pytest.fixture
def job(write_job, tmp_path):
    write_jsonl(tmp_path / "chat.jsonl", ROWS)
    return write_job(tmp_path, eval={"sets": {"chat": "chat.jsonl"}})


def encoded(spec):
    (found,) = encode_sets(spec, open_inputs(spec).encoder, open_sets(spec, {}))
    return found


def begin(job, keys=None):
    (request,) = make_requests([orc.load_spec(job, keys)])
    start_run(request.folder, request.spec, None, request.contents, request.commits)
    return request


def test_a_path_is_relative_to_its_spec_and_an_override_adds_to_it(job, tmp_path):
    keys = parse_overrides(["eval.sets.chat.max_rows=2", "eval.sets.chat.system=Rule: be brief"])
    chat = orc.load_spec(job, keys).eval.sets["chat"]
    assert (chat.path, chat.max_rows, chat.system) == (str(tmp_path / "chat.jsonl"), 2, "Rule: be brief")


def test_an_extending_spec_replaces_a_set_whole_or_removes_it(write_job, tmp_path):
    sets = {"chat": {"path": "a.csv", "system": "sun"}, "code": "b.csv", "prose": "c.txt"}
    own = {"extends": str(write_job(tmp_path, eval={"sets": sets}))}
    spec = orc.load_spec(own | {"eval": {"sets": {"chat": "/d.csv", "code": None}}})
    assert list(spec.eval.sets) == ["chat", "prose"]
    assert (spec.eval.sets["chat"].path, spec.eval.sets["chat"].system) == ("/d.csv", None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval.sets": ["a.csv"]}, "eval.sets must give each set a name"),
        ({"eval.sets": {"../up": "a.csv"}}, 'has the name "../up"'),
        ({"eval.sets.chat": 5}, "eval.sets.chat is 5, .* For example, chat: {path"),
        ({"eval.sets.chat": {"max_rows": 5}}, "eval.sets.chat.path is required"),
        ({"eval.sets.chat.max_row": 5}, "Did you mean eval.sets.chat.max_rows"),
        ({"eval.sets.chat.max_rows": 0}, "eval.sets.chat.max_rows is 0, .* the default, 128"),
        ({"eval.sets.chat.split": "test"}, "eval.sets.chat has split, which is for"),
        ({"eval.sets.chat.columns": {"prompt": "q"}}, "eval.sets.chat.columns must name prompt and"),
        ({"eval.sets.chat.columns": {"prompt": "q", "chosen": "a"}}, "a set has one reply"),
        ({"eval.sets.chat": "s3://key:secret@bucket/a.csv"}, "eval.sets.chat has keys in it"),
        ({"data.eval": None, "data.eval_fraction": 0}, "eval.sets need held-out rows"),
        ({"eval.metrics": [{"name": "eval_chat_loss", "pattern": "a"}]}, "a metric's name too"),
        ({"sweep.metric": "eval_code_loss"}, "Use one of eval_loss, eval_chat_loss"),
        ({"sweep": {"metric": "eval_chat_loss", "mode": "max"}}, "would pick the worst"),
    ],
)
def test_a_faulty_set_is_refused_by_its_key(job, keys, message):
    with pytest.raises(InputError, match=message):
        orc.load_spec(job, keys)


def test_a_set_takes_nothing_from_the_data_section(job):
    keys = {
        "data.system": "sun",
        "data.format": {"prompt": "{prompt}?"},
        "data.seed": 5,
        "data.max_length": 9,
    }

    def tokens(keys):
        spec = orc.load_spec(job, {"eval.sets.chat.max_rows": 3} | keys)
        return [example.sequences[0].ids.tolist() for example in encoded(spec).examples]

    assert tokens(keys) == tokens({}) != tokens({"eval.sets.chat.system": "sun"})


def test_check_counts_every_row_and_names_the_first_bad_one_with_the_sets_own_key(job, tmp_path):
    write_jsonl(tmp_path / "chat.jsonl", [*ROWS, {"prompt": "a", "completion": ""}, LONG_ROW, *rows(2)])
    keys = {"data.system": "sun", "data.columns": {"prompt": "prompt", "completion": "completion"}}
    check = orc.check(spec := orc.load_spec(job, keys | {"eval.sets.chat.max_length": 70}))
    chat = check.sets["chat"]
    assert (chat.rows, sum(chat.dropped.values()), chat.unused, chat.overlap) == (8, 1, 0, 2)
    assert chat.truncated and 0 < check.estimate.sets_seconds < check.estimate.evaluation_seconds
    assert "chat.jsonl line 6" in check.error and "set eval.sets.chat.bad_rows: skip" in check.error
    assert "2 rows of eval.sets.chat, first " in repr(check) and "chat.jsonl line 8" in repr(check)
    (request,) = make_requests([spec])
    with pytest.raises(InputError) as refusal:
        encode_missing_sets(request, open_inputs(spec))
    assert str(refusal.value) == check.error
    assert not encoded(orc.load_spec(spec, {"eval.sets.chat.bad_rows": "skip"})).error


def test_overlap_is_found_under_another_system_prompt_and_another_reply(job, tmp_path):
    write_jsonl(tmp_path / "chat.jsonl", [*ROWS, rows(1)[0] | {"completion": "another"}])
    assert orc.check(orc.load_spec(job, {"data.system": "sun"})).sets["chat"].overlap == 1


def test_max_rows_is_a_sample_of_the_whole_file(job, tmp_path):
    write_jsonl(tmp_path / "chat.jsonl", rows(200, start=1000))
    found = encoded(orc.load_spec(job))
    assert (len(found.examples), found.unused) == (128, 72) and found.counts["place"].max() > 128
    assert len(encoded(orc.load_spec(job, {"eval.sets.chat.max_rows": None})).examples) == 200


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"^eval.sets.chat: .*data.eval.csv"),
        ("a,b\n1,2\n", r"^eval.sets.chat: .*/data.eval.csv: cannot tell .* eval.sets.chat.columns"),
        ("prompt,completion,image\na,b,c.png\n", "has images, but a set is text"),
    ],
)
def test_a_file_that_cannot_be_a_set_is_refused_before_anything_starts(job, tmp_path, content, message):
    if content:
        (tmp_path / "data.eval.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        make_requests([orc.load_spec(job, {"eval.sets.chat": tmp_path / "data.eval.csv"})])


def test_a_run_is_known_by_its_sets_contents_and_not_their_paths(job, tmp_path):
    begin(job)
    moved = shutil.copy(tmp_path / "chat.jsonl", tmp_path / "moved.jsonl")
    assert begin(job, {"eval.sets.chat": moved}).folder.name == "job"
    write_jsonl(tmp_path / "chat.jsonl", ROWS[1:])
    assert "the contents of eval.sets.chat.path changed. Starting job-2" in begin(job).note
    assert "run: eval.sets.chat was removed. Starting job-3" in begin(job, {"eval.sets": {}}).note


def test_a_run_that_was_stored_without_the_key_is_still_the_same_run(job):
    file = Path(begin(job, {"eval": {}}).folder.path, "run.json")
    stored = json.loads(file.read_text())
    del stored["spec"]["eval"]["sets"], stored["defaults"]["eval.sets"]
    file.write_text(json.dumps(stored))
    assert [begin(job, keys).folder.name for keys in ({"eval": {}}, {})] == ["job", "job-2"]


def test_a_resumed_run_keeps_its_rows_and_writes_lost_ones_again(job, tmp_path):
    request = begin(job)
    inputs = open_inputs(request.spec)
    store_sets(request, encode_missing_sets(request, inputs), {}, print)
    assert encode_missing_sets(request, inputs) == []
    shutil.rmtree(Path(request.folder.path, "sets/chat"))
    assert len(encode_missing_sets(request, inputs)) == 1
    write_jsonl(tmp_path / "chat.jsonl", ROWS[1:])
    with pytest.raises(InputError, match=r"eval.sets changed while the run was starting"):
        encode_missing_sets(request, inputs)


def test_a_set_on_the_hub_is_its_test_split_at_the_commit_that_the_run_began_on(hub, job):
    def commit(answer):
        splits = {"train.csv": "unwanted", "test.csv": answer}
        hub.commit("me/rows", {name: f"prompt,completion\nq,{reply}\n" for name, reply in splits.items()})

    def started(keys):
        request = begin(job, {"eval.sets.chat": "hf://datasets/me/rows"} | keys)
        return request.folder.name, next(request.sets["chat"][0].records()).parse()["completion"]

    commit("first")
    assert started({}) == ("job", "first")
    commit("second")
    assert (started({}), started({"train.lr": 0.1})) == (("job", "first"), ("job-2", "second"))


@pytest.mark.acceptance
def test_a_set_and_its_run_may_be_in_an_object_store(bucket, job, tmp_path):
    Folder(bucket).write("chat.jsonl", (tmp_path / "chat.jsonl").read_bytes())
    request = begin(job, {"eval.sets.chat": f"{bucket}/chat.jsonl", "output": f"{bucket}/runs"})
    store_sets(request, encode_missing_sets(request, open_inputs(request.spec)), {}, print)
    assert find_sets(Folder(f"{bucket}/runs/job"))["chat"].rows == len(ROWS)


def test_a_submitted_job_takes_its_sets_along(job, tmp_path):
    spec = orc.load_spec(job, {"eval.sets.chat.max_rows": 3})
    (before,) = make_requests([spec])
    Bundle([spec]).write(tmp_path / "job.zip")
    zipfile.ZipFile(tmp_path / "job.zip").extractall(tmp_path / "there")
    (tmp_path / "chat.jsonl").unlink()
    (after,) = make_requests([orc.load_spec(tmp_path / "there" / SPECS / "0000.json")])
    assert (after.contents, after.spec.eval.sets["chat"].max_rows) == (before.contents, 3)


def test_a_pushed_spec_has_no_sets_folder_whatever_the_set_is_called(job, tmp_path):
    keys = {"eval.sets.system": {"path": tmp_path / "rules.csv", "system": "/no_think"}}
    pushed = spec_without_paths(orc.load_spec(job, keys)).decode()
    assert str(tmp_path) not in pushed and "rules.csv" in pushed and "/no_think" in pushed
