"""Metrics and rewards that are given as callables."""

import subprocess
import sys
import threading
import zipfile
from functools import partial
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.jobs.bundle import Bundle
from orchestrator.run_folder.fingerprint import content_digests
from orchestrator.specs.functions import keep_functions
from workers.data.example import Example
from workers.generation.metric_set import MetricSet

CELL = """
import re
WORDS, PATTERN = {"sun", "cat", "red", "dog"}, re.compile("[a-z]+")
class Scale:
    def apply(self, count):
        return count * 2
def count(text):
    return sum(word in WORDS for word in PATTERN.findall(text))
def known(completions, bonus=0):
    return [Scale().apply(count(text)) + bonus for text in completions]
"""


def spec_with(metric, **keys):
    tree = {"model": {"name": "org/m"}, "data": {"train": "a.csv"}, "eval": {"metrics": [metric]}}
    return orc.load_spec(tree | keys)


def defined(cell, file="<cell>"):
    exec(compile(cell, file, "exec"), names := {"__name__": "__main__"})
    return names["known"]


def digests(metric):
    return content_digests(spec_with(metric), [])


def scores(spec, text="a red cat"):
    return MetricSet(spec.metrics).scores([Example([])], [text])


def longer(completions, than):
    return [len(text) > than for text in completions]


class Length:
    def __call__(self, completions):
        return list(map(len, completions))


@pytest.mark.parametrize(
    ("metric", "wanted"),
    [
        (defined(CELL), {"known": [4]}),
        ({"name": "size", "function": lambda completions: [len(completions[0])]}, {"size": [9]}),
        (partial(longer, than=3), {"longer": [1]}),
        (Length(), {"Length": [9]}),
    ],
)
def test_any_callable_scores_under_its_name(metric, wanted):
    assert scores(spec_with(metric)) == wanted


@pytest.mark.parametrize(
    "change",
    [
        ('"dog"', '"fox"'),
        ("a-z", "a-y"),
        ("* 2", "* 3"),
        ("in WORDS", "not in WORDS"),
        ("bonus=0", "bonus=1"),
    ],
)
def test_a_change_to_the_function_or_to_what_it_uses_is_another_run(change):
    same = defined("\n\nunused = 1" + CELL, "/tmp/ipykernel_7/123.py")
    assert digests(defined(CELL)) == digests(same) != digests(defined(CELL.replace(*change)))


def test_the_notebooks_own_classes_are_left_as_they_are():
    known = defined(CELL.replace("count * 2", "count * FACTOR") + "FACTOR = 2")
    doubled = spec_with(known)
    known.__globals__["FACTOR"] = 3
    tripled = spec_with(known)
    first, second = MetricSet(doubled.metrics), MetricSet(tripled.metrics)
    assert [each.scores([Example([])], ["cat"]) for each in (first, second)] == [
        {"known": [2]},
        {"known": [3]},
    ]
    assert known(["cat"]) == [3]


def test_a_partials_argument_is_part_of_it():
    assert digests(partial(longer, than=3)) == digests(partial(longer, than=3))
    assert digests(partial(longer, than=3)) != digests(partial(longer, than=4))


@pytest.mark.slow
def test_another_process_finds_the_same_run_and_loads_the_function_without_its_module(tmp_path):
    kept = keep_functions(spec_with(partial(longer, than=3), output=str(tmp_path)))
    program = f"""{CELL}
import orchestrator as orc, pickle, sys
print(pickle.loads(open({kept.metrics[0].file!r}, "rb").read())(["four"]), "tests" in sys.modules)
tree = {{"model": {{"name": "org/m"}}, "data": {{"train": "a.csv"}}, "eval": {{"metrics": [known]}}}}
print(orc.load_spec(tree).metrics[0].file)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    loaded, file = done.stdout.splitlines()
    assert loaded == "[True] False"
    assert Path(file).name == Path(spec_with(defined(CELL)).metrics[0].file).name
    assert not Path(file).exists()


def test_it_is_kept_in_an_output_on_s3_and_travels_with_a_submitted_job(bucket, tmp_path):
    spec = spec_with(defined(CELL), output=bucket)
    kept = orc.load_spec(keep_functions(spec))
    assert kept.metrics[0].file.startswith(f"{bucket}/.functions/") and scores(kept) == {"known": [4]}
    assert content_digests(kept, []) == content_digests(spec, [])
    Bundle([orc.load_spec(spec, {"data.train": "s3://data/a.csv"})]).write(tmp_path / "job.zip")
    zipfile.ZipFile(tmp_path / "job.zip").extractall(tmp_path)
    assert scores(orc.load_spec(tmp_path / "job-specs/0000.json")) == {"known": [4]}


def test_one_that_cannot_be_named_or_sent_is_refused():
    with pytest.raises(orc.InputError, match=r"eval\.metrics has a function without a name"):
        spec_with(lambda completions: [1])
    with pytest.raises(
        orc.InputError, match=r"longer cannot be sent to the workers .*lock.* inside the func"
    ):
        spec_with(partial(longer, than=threading.Lock()))


def test_a_pickle_of_another_python_is_not_run(tmp_path):
    (file := tmp_path / "0.cpython-39.pkl").write_bytes(
        Path(spec_with(Length()).metrics[0].file).read_bytes()
    )
    with pytest.raises(orc.InputError, match="the Python version in its name"):
        scores(spec_with({"function": f"{file}:Length"}))
