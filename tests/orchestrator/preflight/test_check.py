"""`check`, `init`, `schema` and `doctor`."""

import json
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.specs.yaml_file import yaml
from tests.support import local
from tests.support import tiny as tiny_data
from tests.support.previews import chat, refusal
from tests.support.processes import free_port
from tests.support.tiny import TEMPLATE, rows


@pytest.fixture(autouse=True)
def a_known_machine(monkeypatch):
    """Measuring it takes a second."""
    monkeypatch.setattr("orchestrator.preflight.estimate._MEASURING_SECONDS", 0)


@pytest.fixture
def check(invoke):
    def check(content, *arguments, status=0, **options):
        done = invoke(content, *arguments, command=["check", "--json"], **options)
        assert done.exit_code == status, (done.stderr, done.exception)
        return json.loads(done.stdout)

    return check


def problems(report):
    return {found["kind"]: found for found in report["problems"] if found["kind"] != "few_steps"}


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_its_counts_are_those_of_the_examples_that_preview_shows(check, show):
    report, examples = check(rows(40), "data.eval_fraction=0"), show(rows(40))
    lengths = [len(sequence["input_ids"]) for (sequence,) in examples]
    assert report["tokens"]["total"] == sum(lengths)
    assert report["tokens"]["trained"] == sum(sum(sequence["weights"]) for (sequence,) in examples)
    assert report["lengths"]["longest"] == max(lengths) and not problems(report)
    bins = report["lengths"]["histogram"]
    assert [count for _, _, count in bins] == [
        sum(low <= n <= high for n in lengths) for low, high, _ in bins
    ]
    assert sum(count for _, _, count in bins) == 40 and len(bins) > 3


def test_dropped_rows_are_listed_by_reason_with_their_lines(check, invoke):
    content = rows(30)
    for line in (4, 9):
        content[line - 1]["completion"] = ""
    content[20]["prompt"] = "?" * 200
    report = check(content, "data.max_length=150", status=2)
    assert {drop["reason"]: drop["places"] for drop in report["drops"]} == {
        "empty": ["line 4", "line 9"],
        "overlong": ["line 21"],
    }
    assert report["error"] + "\n" == refusal(invoke(content, "--json"))
    assert report["lengths"]["histogram"][-1][::2] == [151, 1]
    assert check(content, "data.max_length=150", "data.bad_rows=skip")["error"] is None
    shown = invoke(content, command=["check"]).stdout
    assert "Dropped 2 rows (empty): line 4, line 9" in shown and "The run would stop" in shown


def test_duplicates_overlap_and_special_tokens_are_found_with_their_lines(check, tmp_path):
    content = [*rows(20), rows(20)[2], {"prompt": "a", "completion": "[INST]"}]
    held_out = tiny_data.write_jsonl(
        tmp_path / "eval.jsonl", [*rows(3, 100), rows(6)[5] | {"completion": "x"}]
    )
    found = problems(check(content, f"data.eval={held_out}"))
    assert {kind: problem["rows"] for kind, problem in found.items()} == {
        "duplicates": 1,
        "overlap": 1,
        "markers": 1,
    }
    message = {kind: problem["message"].replace(f"{tmp_path}/", "") for kind, problem in found.items()}
    assert "rows.jsonl line 21, which repeats rows.jsonl line 3" in message["duplicates"]
    assert "eval.jsonl line 4, at rows.jsonl line 6" in message["overlap"]
    assert "[INST] at rows.jsonl line 22" in message["markers"]


def test_a_templates_new_special_tokens_are_a_problem_until_they_are_trained(check):
    template = TEMPLATE.replace("<|end|>", "<|done|>")
    assert "<|done|>" in problems(check(rows(9), template=template))["unlearned_markers"]["message"]
    assert not problems(check(rows(9), "model.special_tokens=['<|done|>']", template=template))


def test_a_common_system_prompt_counts_as_a_shared_prefix(check):
    settings = ["data.eval_fraction=0", "train.batch_size=8", "data.system=" + "?" * 100]
    content = [{"prompt": letter, "completion": "a"} for letter in "ABCDEFGH"]
    tokens = check(content, *settings)["tokens"]
    length, own = tokens["total"] // 8 - 1, 6  # its last token predicts nothing, so it is not computed
    assert tokens["shared"] == pytest.approx(7 * (length - own) / (8 * length))
    assert check(content, *settings, "compute.packing=flat")["tokens"]["shared"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"lora.variant": "dora"}, {"lora": None}, {"model.chat_template": "chatml"}],
    ids=str,
)
def test_steps_and_parameters_are_those_of_the_trial(tiny, tmp_path, settings):
    job = local.make_job(tiny(), tmp_path, settings | {"data.eval_fraction": 0})
    plan = orc.check(job.spec, data=local.TRAIN_ROWS).plan
    steps, trained = (
        len(local.train(job)),
        sum(tensor.numel() for tensor in local.first_moments(job).values()),
    )
    assert (plan.trials, plan.steps, plan.trainable) == (1, (steps, steps), (trained, trained))
    assert plan.parameters == sum(tensor.numel() for tensor in local.tensors(tiny()).values())


def test_a_sweep_has_its_least_and_its_most(check):
    plan = check(rows(40), "sweep={search: grid, space: {lora.r: [2, 8], train.batch_size: [2, 19]}}")["plan"]
    # Three epochs of 30 rows. ASHA may stop all but one trial at a quarter.
    assert (plan["trials"], plan["steps"], plan["trainable"][1]) == (4, [6, 45], 4 * plan["trainable"][0])
    assert (plan["total_steps"], plan["is_adaptive"]) == ([6 + 3 * 2, 4 * 45], False)


def test_the_default_run_and_search_have_a_least_and_a_most_time(check):
    plain, swept = check(rows(400)), check(rows(400), "sweep={}")
    assert (plain["data"]["eval_rows"], plain["plan"]["lr"], swept["plan"]["lr"]) == (100, 1e-3, None)
    assert plain["plan"]["steps"] == plain["plan"]["total_steps"] == [113, 152]
    least, most = swept["plan"]["total_steps"]
    # Three trials are set aside at step 25, and the budget may cut the leader to 60%.
    assert least == 90 + 3 * 25 < most <= 2.45 * 152
    for report in (plain, swept):
        assert 0 < report["estimate"]["total_seconds"][0] < report["estimate"]["total_seconds"][1]


def test_a_model_too_large_for_the_machine_is_a_problem_without_its_weights(check, tiny, tmp_path):
    config = json.loads(Path(tiny(), "config.json").read_text()) | {"intermediate_size": 2**33}
    tiny_data.tokenizer().save_pretrained(tmp_path / "giant")
    (tmp_path / "giant/config.json").write_text(json.dumps(config))
    (tmp_path / "giant/model.safetensors").touch()
    report = check(rows(9), f"model.name={tmp_path}/giant")
    assert (
        "memory" in problems(report) and report["estimate"]["memory_bytes"] > 4 * report["plan"]["parameters"]
    )


def test_disk_grows_with_the_trials_and_is_a_problem_if_it_is_not_free(check, monkeypatch):
    sweeps = [f"sweep={{search: grid, space: {{train.lr: {rates}}}}}" for rates in ([0.1], [0.1, 0.2, 0.3])]
    one, three = (check(rows(9), sweep) for sweep in sweeps)
    weights = 4 * one["plan"]["trainable"][1]
    assert weights < one["estimate"]["disk_bytes"] <= three["estimate"]["disk_bytes"] - 2 * weights
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=one["estimate"]["disk_bytes"]))
    assert ["disk" in problems(check(rows(9), sweep)) for sweep in sweeps] == [False, True]


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        (
            "my rows.csv",
            "ID;Text: é;Category\n" + "".join(f"{n};q{n};a\n" for n in range(9)),
            "data.columns is",
        ),
        ("rows.jsonl", [*rows(9), {"prompt": "a"}], "data.bad_rows is skip: some cannot be used"),
        ("rows.jsonl", [chat(f"{n}", "a") | {"tools": [{"name": "f"}]} for n in range(9)], "is chatml"),
        ("rows.jsonl", [chat("q", "a")], "data.eval_fraction is 0"),
        ("rows.csv", "prompt,chosen,rejected\nq,a,b\nr,a,b\n", "task is dpo"),
        ("rows.csv", "Export\nprompt,completion\nq,a\nr,b\n", "has its header at line 2"),
    ],
    ids=["columns", "bad rows", "tools", "one row", "preferences", "a title"],
)
def test_init_writes_a_spec_that_passes_check_and_says_what_it_chose(tiny, tmp_path, name, content, note):
    data = tmp_path / name
    tiny_data.write_jsonl(data, content) if isinstance(content, list) else data.write_text(content)
    arguments = ["init", data, "--model", tiny(), "--output", target := tmp_path / "specs/job.yaml"]
    assert note in cli(*arguments).stdout
    report = orc.check(target)
    assert report.error is None and report.data.train_rows > 0
    assert "# " in (written := target.read_text()) and f"../{name}" in written
    assert "exists already" in refusal(cli(*arguments)) and target.read_text() == written


def test_the_schema_accepts_what_load_spec_does_and_refuses_mistakes():
    schema = json.loads(cli("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    for path in Path(__file__).parents[3].glob("configs/*.yaml"):
        assert is_valid(yaml().load(path)), path
    base = {"model": {"name": "a/b"}, "data": {"train": [{"path": "a.csv", "share": 0.5}, "b.csv"]}}
    right = {"sweep": {"space": {"train.lr": {"log": [1e-4, 1e-3]}}}, "eval": {"metrics": ["exact_match"]}}
    right["hooks"] = [{"type": "webhook", "url_env": "URL"}]
    assert (
        orc.load_spec(base | right)
        and is_valid(base | right)
        and is_valid({"extends": "a.yaml", "lora": None})
    )
    for wrong in ({"trian": {}}, {"lora": {"r": 0}}, {"sweep": {"space": {"lr": [1]}}}, {"task": "stf"}):
        assert not is_valid(base | wrong), wrong


def test_doctor_covers_each_area_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = cli("doctor", "--json")
    areas = {finding["area"] for finding in json.loads(done.stdout)}
    assert (done.exit_code, areas) == (0, {"versions", "devices", "extras", "storage", "tracking"})
    assert not list(tmp_path.iterdir())


def test_doctor_names_an_output_and_a_store_that_do_not_work(write_job, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:planted@127.0.0.1:{free_port()}")
    done = cli("doctor", write_job(tmp_path, output="train.jsonl/runs"))
    output, store = [line for line in done.stdout.splitlines() if "failed" in line[:10]]
    assert "cannot be written" in output and "does not answer" in store
    assert done.exit_code == 1 and "planted" not in done.output
