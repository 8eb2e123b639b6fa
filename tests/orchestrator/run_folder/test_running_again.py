"""Which run folder a spec belongs to, and which shards."""

import json
import os
import shutil

import pytest

import orchestrator as orc
from orchestrator.dataprep.cache import ShardCache, fingerprint
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.run_folder.fingerprint import content_digests
from orchestrator.run_folder.folder import choose_folder, start_run
from orchestrator.run_folder.lock import lock_run
from tests.support import tiny as tiny_data
from workers.data.sources import find_sources
from workers.spec import assign
from workers.storage import Folder

SWEEP = {"space": {"lora.r": [4, 8]}}


@pytest.fixture
def spec(tiny, tmp_path):
    (tmp_path / "train.csv").write_text("prompt,completion\na,b\nc,d\n")
    tree = {"name": "job", "output": tmp_path / "runs", "model": {"name": tiny()}, "sweep": SWEEP}
    return orc.load_spec(tree | {"data": {"train": tmp_path / "train.csv"}})


def contents(spec):
    return content_digests(spec, find_sources(spec.data))


def start(spec, overrides=None):
    spec = orc.load_spec(spec, overrides)
    folder, spec, note = choose_folder(spec, contents(spec))
    if not folder.has("run.json"):
        start_run(folder, spec, None, contents(spec))
    return folder.name, note


def change_one_character(path):
    before = path.stat()
    path.write_text(path.read_text().replace("c,d", "c,e"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"compute.workers": 2, "compute.strategy": "ddp", "tracking.tags": {"a": "b"}},
        {"train.checkpoint_every": 5, "train.keep_checkpoints": 9},
        {"sweep.trials": 9, "sweep.space.train.lr": [1e-3]},
    ],
    ids=str,
)
def test_free_and_extending_keys_keep_the_run(spec, overrides):
    start(spec)
    assert start(spec, overrides) == ("job", None)


def test_moved_files_keep_the_run(spec, tmp_path):
    start(spec)
    moved = {"data.train": shutil.move(spec.data.train, tmp_path / "moved.csv")}
    moved["model.name"] = shutil.copytree(spec.model.name, tmp_path / "model")
    assert start(spec, moved) == ("job", None)


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"lora.alpha": 8}, "lora.alpha was 32 and is now 8"),
        ({"sweep": None}, "sweep was removed"),
        ({"sweep.search": "grid"}, 'sweep.search was "tpe" and is now "grid"'),
    ],
)
def test_any_other_change_starts_a_new_run_and_says_what_differs(spec, overrides, difference):
    start(spec)
    name, note = start(spec, overrides)
    assert name == "job-2" and note.endswith(f"is a different run: {difference}. Starting job-2.")
    assert (start(spec, overrides), start(spec)) == (("job-2", None), ("job", None))


def resolved(spec, overrides=None):
    spec = orc.load_spec(spec, overrides)
    folder, spec, _ = choose_folder(spec, contents(spec))
    return folder.name, spec


def store_as_begun_with(run_file, values, format_=2):
    """Rewrites run.json as a release with other defaults would have written it."""
    stored = json.loads(run_file.read_text()) | {"format": format_}
    for key, value in values.items():
        assign(stored["spec"], key, value)
    stored["defaults"] |= values
    if format_ == 1:
        del (
            stored["defaults"],
            stored["spec"]["train"]["stable_steps"],
            stored["spec"]["train"]["decay_steps"],
        )
    run_file.write_text(json.dumps(stored))


def test_check_plans_with_the_defaults_that_the_run_would_keep(spec, tmp_path):
    (tmp_path / "train.csv").write_text("prompt,completion\n" + "".join(f"q{n},a\n" for n in range(40)))
    spec = orc.load_spec(spec, {"train.epochs": 1, "data.eval_fraction": 0.25})
    start(spec)
    store_as_begun_with(tmp_path / "runs/job/run.json", {"train.batch_size": 5})
    stored, new = orc.check(spec), orc.check(orc.load_spec(spec, {"train.seed": 1, "on_change": "error"}))
    assert (stored.plan.steps, new.plan.steps) == ((6, 6), (2, 2))
    assert "keeps the defaults" in " ".join(stored.notes) and not new.notes


def test_a_run_keeps_any_default_that_it_began_with_and_a_given_value_is_obeyed(spec, tmp_path):
    start(spec)
    store_as_begun_with(tmp_path / "runs/job/run.json", {"train.batch_size": 5, "lora.alpha": 9})
    name, resumed = resolved(spec, {"sweep.trials": 3})
    assert (name, resumed.train.batch_size, resumed.lora.alpha, resumed.sweep.trials) == ("job", 5, 9, 3)
    assert "keeps the defaults that it began with" in start(spec)[1]
    for given in ({"train.batch_size": 16}, {"lora.alpha_ratio": 2}, {"train.seed": 1}):
        name, new = resolved(spec, given)
        assert (name, new.train.batch_size, new.lora.effective_alpha) == ("job-2", 16, 32)


def test_the_default_search_is_extended_by_a_space_but_not_by_another_search(spec):
    start(spec := orc.load_spec(spec, {"sweep": {}}))
    name, wider = resolved(spec, {"sweep.space.lora.r": [8, 128]})
    assert (name, wider.sweep.search, wider.sweep.space["lora.r"]) == ("job", "tpe", [8, 128])
    assert resolved(spec, {"sweep.search": "tpe"})[0] == "job-2"
    start_run(Folder(spec.output) / name, wider, None, contents(wider))
    assert resolved(spec) == ("job", spec)


@pytest.mark.parametrize("sweep", [{}, {"search": "auto"}])
@pytest.mark.parametrize(("first", "second"), [({}, {"lora.r": 16}), ({"lora.r": 16}, {})])
def test_giving_the_default_rank_makes_another_default_search(spec, sweep, first, second):
    start(spec := orc.load_spec(spec, {"sweep": sweep}), first)
    assert resolved(spec, first)[0] == "job"
    name, other = resolved(spec, second)
    assert (name, "lora.r" in other.sweep.space) == ("job-2", not second)


def test_a_run_whose_space_is_removed_goes_on_with_the_default_space_of_its_search(spec):
    start(spec)
    name, resumed = resolved(spec, {"sweep": {}})
    assert (name, resumed.sweep) == ("job", orc.load_spec(spec, {"sweep": {"search": "tpe"}}).sweep)


def test_a_value_that_is_set_on_a_copy_of_a_spec_is_no_default(spec):
    copy = spec.model_copy(update={"train": spec.train.model_copy(update={"batch_size": 3})})
    assert orc.load_spec(copy).train.batch_size == 3


def test_a_default_sweep_of_format_1_goes_on_under_its_own_search(spec, tmp_path):
    start(spec := orc.load_spec(spec, {"sweep": {}}))
    space = {"lora.r": [4, 16, 64], "lora.alpha": [16, 32], "train.lr": {"log": [1e-4, 3e-3]}}
    old = {"sweep.search": "tpe", "sweep.scheduler": "asha", "sweep.space": space, "data.eval_fraction": 0.05}
    old |= {"train.lr": 2e-4, "train.epochs": 1, "train.schedule": "cosine", "train.eval_every": None}
    store_as_begun_with(tmp_path / "runs/job/run.json", old, format_=1)
    assert resolved(spec, {"sweep.trials": 20}) == ("job", spec.with_params(old | {"sweep.trials": 20}))
    name, new = resolved(spec, {"train.epochs": "auto"})
    assert (name, new) == ("job-2", spec)


def test_changed_data_is_a_different_run(spec, tmp_path):
    start(spec)
    change_one_character(tmp_path / "train.csv")
    with pytest.raises(orc.InputError, match=r"the contents of data\.train changed"):
        start(spec, {"on_change": "error"})
    assert start(spec)[0] == "job-2"


def test_editing_a_runs_own_spec_makes_a_different_run(spec, tmp_path):
    start(spec)
    copy = tmp_path / "runs/job/spec.yaml"
    assert start(copy) == ("job", None)
    copy.write_text(copy.read_text().replace("batch_size: 16", "batch_size: 2"))
    name, note = start(copy)
    assert name == "job-2" and "train.batch_size was 16 and is now 2" in note
    copy.write_text("spoilt: [")
    assert start(spec) == ("job", None)


@pytest.mark.parametrize("name", ["job", "job-7", "keeper"])
def test_a_moved_runs_own_spec_resumes_it_where_it_is_now(spec, tmp_path, name):
    start(spec)
    moved = shutil.move(tmp_path / "runs/job", tmp_path / "elsewhere" / name)
    own = orc.load_spec(moved / "spec.yaml")
    assert choose_folder(own, contents(own)) == (Folder(str(moved)), own, None)


def test_a_job_whose_name_ends_in_a_number_keeps_its_folder_to_itself(spec):
    start(spec, {"name": "job-2", "sweep.space": {"train.lr": [1e-3]}})
    assert start(spec) == ("job", None)


def test_a_changed_metric_module_is_a_different_run(spec, tmp_path, monkeypatch):
    (tmp_path / "my_scores.py").write_text("def mine(prompts, completions): return 'c,d'")
    monkeypatch.syspath_prepend(tmp_path)
    metric = {"eval.metrics": [{"function": "my_scores:mine"}]}
    assert start(spec, metric) == start(spec, metric) == ("job", None)
    change_one_character(tmp_path / "my_scores.py")
    assert "the contents of eval.metrics changed" in start(spec, metric)[1]


def test_someone_elses_folder_is_never_taken(spec, tmp_path):
    (tmp_path / "runs/job").mkdir(parents=True)
    (tmp_path / "runs/job/spec.yaml").write_text("mine")
    assert start(spec) == ("job-2", None)


def test_a_second_driver_is_refused_until_the_first_has_gone(spec):
    folder, _, _ = choose_folder(spec, contents(spec))
    with lock_run(folder), pytest.raises(orc.RunError, match="another process"), lock_run(folder):
        pass
    with lock_run(folder):
        assert choose_folder(spec, contents(spec)) == (folder, spec, None)


def test_a_job_refused_before_training_leaves_no_run_behind(spec, tmp_path):
    with pytest.raises(orc.InputError, match="v_porj"):
        orc.run(orc.load_spec(spec, {"lora.targets": ["q_proj", "v_porj"]}))
    assert list((tmp_path / "runs").iterdir()) == []


def shards(spec, overrides=None):
    inputs = open_inputs(orc.load_spec(spec, overrides))
    return ShardCache(
        inputs.spec.output,
        fingerprint(inputs.spec, contents(inputs.spec), inputs.tokenizer, inputs.encoder.limit),
    ).folder


def test_shards_are_rebuilt_for_whatever_changes_them_and_for_nothing_else(spec, tmp_path):
    usual = shards(spec)
    assert shards(spec, {"train.lr": 0.5, "train.seed": 1, "train.batch_size": 3, "name": "other"}) == usual

    (tmp_path / "chat.jinja").write_text(tiny_data.TEMPLATE + " ")
    tokenizer = tiny_data.tokenizer()
    tokenizer.eos_token = "<|end|>"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    changes = {
        "model.chat_template": tmp_path / "chat.jinja",
        "model.chat_template_kwargs": {"mood": "calm"},
        "model.tokenizer": tmp_path / "tokenizer",
        "data.max_length": 100,
        "data.seed": 1,
    }
    found = [shards(spec, {key: value}) for key, value in changes.items()]
    change_one_character(tmp_path / "train.csv")
    assert len({usual, *found, shards(spec)}) == len(changes) + 2
