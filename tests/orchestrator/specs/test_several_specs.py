"""`extends`, folders of specs, and what is checked before any of several jobs starts."""

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.specs import list_specs

BASE = """
name: base
model: {name: org/model}
data: {train: train.csv, columns: {prompt: q, completion: a}}
lora: {r: 8, alpha: 4}
train: {lr: 1e-3, epochs: 2}
eval: {metrics: [{function: "scores.py:correct"}]}
sweep: {trials: 3, space: {lora.r: [4, 8]}}
tracking: {register: model, alias: champion, tags: {team: a}}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    monkeypatch.chdir(tmp_path)
    write("shared/base.yaml", BASE)
    write("shared/scores.py", "")
    write("shared/train.csv", "q,a\n1,2\n")
    return write


def test_a_spec_inherits_all_but_names_and_each_path_follows_its_own_file(write, tmp_path):
    write("middle.yaml", "extends: shared/base.yaml\ndata: {eval: eval.csv}\ntrain: {lr: 2e-3}")
    spec = orc.load_spec(
        write("jobs/job.yaml", "extends: ../middle.yaml\ntrain: {epochs: 5}\ntracking: {tags: {b: c}}")
    )
    assert (spec.name, spec.tracking.register, spec.tracking.alias) == ("job", None, None)
    assert (spec.train.lr, spec.train.epochs, spec.lora.r) == (2e-3, 5, 8)
    assert spec.tracking.tags == {"team": "a", "b": "c"}
    assert (spec.data.train, spec.data.eval) == (f"{tmp_path}/shared/train.csv", f"{tmp_path}/eval.csv")
    assert spec.eval.metrics[0].function == f"{tmp_path}/shared/scores.py:correct"
    assert orc.load_spec(spec) == spec


def test_keys_that_belong_together_are_replaced_together(write):
    own = {"lora": {"alpha_ratio": 2}, "data": {"columns": {"messages": "chat"}}}
    spec = orc.load_spec({"extends": "shared/base.yaml", "sweep": {"space": {"train.lr": [1e-4]}}} | own)
    assert (spec.lora.effective_alpha, spec.data.columns.named) == (16, {"messages": "chat"})
    assert (spec.sweep.space, spec.sweep.trials) == ({"train.lr": [1e-4]}, 3)
    assert orc.load_spec({"extends": "shared/base.yaml", "sweep": None}).sweep is None


def test_a_mistake_is_placed_in_the_file_that_has_it(write):
    write("shared/base.yaml", BASE.replace("1e-3", "fast"))
    with pytest.raises(orc.InputError, match=r"base\.yaml line 6: train\.lr"):
        orc.load_spec(write("job.yaml", "extends: shared/base.yaml\ntrain: {epochs: 1}"))
    with pytest.raises(orc.InputError, match=r"job\.yaml line 2: lora sets both"):
        orc.load_spec(write("job.yaml", "extends: shared/base.yaml\nlora: {alpha: 1, alpha_ratio: 2}"))


def test_a_folder_stands_for_its_specs_without_their_bases_or_data(write, tmp_path):
    jobs = [write(f"shared/{name}", '{"extends": "base.yaml"}') for name in ("a.yml", "b.json")]
    write("shared/rows.json", '[{"q": 1}]')
    assert list_specs([tmp_path / "shared", jobs[0]]) == jobs
    with pytest.raises(orc.InputError, match="has no spec"):
        list_specs([write("empty/notes.txt", "").parent])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("train: {lr: fast}", "b.yaml line 2: train.lr"),
        ("data: {train: gone.csv}", "b: data.train: "),
        ("name: a\ntrain: {lr: 1}", "two specs would both run in"),
    ],
)
def test_one_wrong_spec_stops_the_command_before_anything_is_written(write, tmp_path, second, message):
    write("a.yaml", "extends: shared/base.yaml")
    write("b.yaml", f"extends: shared/base.yaml\n{second}")
    refused = CliRunner().invoke(app, ["run", "a.yaml", "b.yaml", "train.epochs=3"])
    assert refused.exit_code == 2 and message in refused.stderr
    assert not (tmp_path / "runs").exists()
