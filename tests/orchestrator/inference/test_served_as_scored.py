"""Whatever answers for a run prompts the model and decodes as its scoring did."""

import json
import sys
from pathlib import Path

import mlflow
import pandas
import pyarrow.parquet as pq
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.dataprep.cache import ShardCache
from orchestrator.preflight.preview import preview
from orchestrator.tracking import model_code
from tests.support import tiny as tiny_data
from tests.support.finished import card_output
from tests.support.preparing import prepare_spec
from tests.support.served import SYSTEM, TOOLS, WORDS, run_with_defaults, saved_for_mlflow, watching_prompts
from workers.data.shards import SplitReader
from workers.data.sources import find_sources

WORD = WORDS[0]
CHAT = [{"role": "user", "content": WORD}]
OTHER_TOOLS = [{"type": "function", "function": {"name": "other"}}]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return run_with_defaults(tiny(), tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def scored(run):
    """The ids of the prompt that was scored for `WORD`, and the answer that it got."""
    split = ShardCache(str(Path(run.path).parent), run.data.fingerprint).find().eval
    (sequence,) = SplitReader(split).take([0])[0].sequences
    rows = pq.read_table(Path(run.path, "trials", run.best.id, "eval.parquet")).to_pylist()
    assert rows[0]["prompt"] == f"After {WORD}?"
    return sequence.ids[: sequence.reply_start].tolist(), rows[0]["answer"]


@pytest.fixture(scope="module")
def exports(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return [orc.export(run, folder / str(merge), merge=merge).path for merge in (False, True)]


@pytest.fixture(scope="module")
def registered(run, tmp_path_factory):
    return mlflow.pyfunc.load_model(saved_for_mlflow(run, tmp_path_factory.mktemp("mlflow") / "saved"))


def post(model, body, kind="application/json"):
    """Sends a request through the parsing of MLflow's server."""
    sent = body if isinstance(body, str) else json.dumps(body)
    answers = json.loads(
        scoring_server.invocations(sent, kind, model, model.metadata.get_input_schema()).response
    )
    return answers["predictions"] if isinstance(answers, dict) else answers


def test_every_way_to_ask_gives_the_prompt_and_the_answer_that_were_scored(
    run, scored, exports, registered, tmp_path, capsys
):
    adapter, merged = exports
    (tmp_path / "prompts.txt").write_text(WORD)
    rows = tiny_data.write_jsonl(tmp_path / "rows.jsonl", [{"word": WORD}])

    def command(*arguments, typed=None):
        done = CliRunner().invoke(app, ["generate", run.path, "--json", *map(str, arguments)], input=typed)
        return json.loads(done.stdout)["answer"]

    def card(folder):
        text = Path(folder, "README.md").read_text().replace("Hello", WORD)
        return card_output(text.replace('"."', repr(str(folder))), capsys)

    def plain(model, **options):
        tokenizer = AutoTokenizer.from_pretrained(adapter if options else merged)
        inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, **options)[0, inputs.input_ids.shape[1] :]
        return tokenizer.decode(output, skip_special_tokens=True).strip("()")  # which the template writes

    def streamed():
        pieces = []
        orc.open_model(run).generate(WORD, on_text=pieces.append)
        return "".join(pieces)

    ways = {
        "generate": lambda: command(WORD),
        "chat": lambda: command(typed=WORD),
        "lines": lambda: command("--file", tmp_path / "prompts.txt"),
        "rows": lambda: command("--file", rows),
        "streamed": streamed,
        "Run.generate": lambda: run.generate(WORD),
        "a trial's folder, as the page asks": lambda: orc.open_model(run.best.path).generate(WORD, images=[]),
        "messages": lambda: run.generate(CHAT),
        "formatted by the caller": lambda: run.generate(f"After {WORD}?"),
        "registered": lambda: registered.predict([WORD])[0],
        "the run's card": lambda: card(Path(run.path, "adapter")),
        "an adapter's card": lambda: card(adapter),
        "a merge's card": lambda: card(merged),
        "generate from an adapter": lambda: orc.open_model(adapter).generate(WORD),
        "generate from a merge": lambda: orc.open_model(merged).generate(WORD),
        "transformers": lambda: plain(AutoModelForCausalLM.from_pretrained(merged)),
        "PEFT": lambda: plain(
            AutoPeftModelForCausalLM.from_pretrained(adapter),
            generation_config=GenerationConfig.from_pretrained(adapter),
        ),
    }
    ids, answer = scored
    for name, ask in ways.items():
        with watching_prompts() as prompts:
            assert (ask(), prompts) == (answer, [ids]), name
    # The control: each default is in the prompt, and the base's penalty would not let a word come twice.
    text = tiny_data.tokenizer().decode(ids)
    assert all(part in text for part in ("04 Mar 2021", '"look"', SYSTEM, f"After {WORD}?", "[quick]"))
    assert answer.endswith(" no no")


def test_eval_gives_a_files_bare_rows_the_runs_defaults(run, scored, exports):
    rows = [{"prompt": WORD, "completion": scored[1]}]
    with watching_prompts() as prompts:
        on_run = orc.evaluate(run, data=rows).scores["eval_loss"]
    assert prompts == [scored[0]] * 2  # the base's, and the tuned model's
    on_export = orc.evaluate(exports[1], data=rows).scores["eval_loss"]
    assert on_export.tuned.value == pytest.approx(on_run.tuned.value, abs=1e-4)


@pytest.mark.parametrize("tools", [OTHER_TOOLS, []], ids=["other tools", "no tools"])
def test_a_caller_overrides_the_defaults_alike_everywhere(run, exports, registered, tools):
    messages = [{"role": "system", "content": "Mine"}, *CHAT, {"role": "assistant", "content": "no"}, *CHAT]
    tokenizer = AutoTokenizer.from_pretrained(exports[1])
    text = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
    with watching_prompts() as prompts:
        run.generate([{"messages": messages, "tools": tools}])
        post(registered, {"messages": messages[1:], "system": "Mine", "tools": tools})
    assert list(map(tokenizer.decode, prompts)) == [text] * 2
    assert "Mine" in text and SYSTEM not in text and "look" not in text and ("other" in text) == bool(tools)
    assert "[quick]" not in tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=True)


@pytest.mark.parametrize("key", ["adapter", "name", "chat_template"])
def test_training_on_from_an_export_applies_only_what_its_own_spec_says(run, exports, tmp_path, key):
    start = {"adapter": exports[0], "name": exports[1], "chat_template": f"{exports[1]}/chat_template.jinja"}
    model = {"name": f"{Path(run.path).parents[1]}/base", key: start[key]}
    train = tiny_data.write_jsonl(tmp_path / "rows.jsonl", [{"word": WORD, "next": "no"}])
    data = {"train": train, "format": {"prompt": "Before {word}!", "completion": "{next}"}}
    spec = orc.load_spec({"model": model, "data": data, "output": tmp_path})
    (example,) = preview(spec, find_sources(spec.data), 1)
    text = tiny_data.tokenizer().decode(example.sequences[0].input_ids)
    assert text.startswith(f"<s>04 Mar 2021\n<|user|>\nBefore {WORD}!<|end|>")


@pytest.mark.parametrize(
    ("systems", "shared"), [("aaa", {"system": "a"}), ("aab", {}), (["a", "a", ""], {})], ids=str
)
def test_a_system_prompt_is_a_default_only_if_all_rows_have_it(tiny, tmp_path, systems, shared):
    files = [
        tiny_data.write_jsonl(
            tmp_path / f"{n}.jsonl", [{"system": system, "prompt": f"{n}", "completion": "no"}]
        )
        for n, system in enumerate(systems)
    ]
    spec = orc.load_spec({"model": {"name": tiny()}, "data": {"train": files}, "output": tmp_path})
    assert prepare_spec(spec).shared == shared


REQUESTS = [
    {"inputs": WORD},
    {"inputs": [WORD]},
    {"inputs": CHAT},
    {"inputs": [CHAT]},
    {"inputs": [{"role": "user", "content": [{"type": "text", "text": WORD}]}]},
    {"inputs": {"prompt": WORD}},
    {"inputs": {"prompt": [WORD], "system": SYSTEM}},
    {"inputs": {"messages": CHAT, "tools": TOOLS}},
    {"inputs": {"messages": [CHAT], "tools": [TOOLS]}},
    {"inputs": [{"messages": CHAT, "system": SYSTEM}]},
    {"inputs": [{"word": WORD, "rules": SYSTEM}]},
    {"instances": [WORD]},
    {"instances": CHAT},
    {"instances": [{"messages": CHAT, "tools": TOOLS}]},
    {"dataframe_records": [{"prompt": WORD, "system": None, "id": 7}]},
    {"dataframe_records": [{"prompt": WORD, "role": "clerk"}]},
    {"dataframe_records": [{"prompt": WORD, "messages": [*CHAT, {"role": "assistant", "content": "no"}]}]},
    {"dataframe_records": [{"messages": WORD}]},
    {"dataframe_records": [{"role": "system", "content": SYSTEM}, *CHAT]},
    {"dataframe_split": {"columns": ["anything"], "data": [[WORD]]}},
    {"dataframe_split": {"data": [[WORD]]}},
    {"prompt": WORD},
    {"messages": CHAT, "model": "any", "temperature": 0, "max_tokens": 8, "n": 1, "stream": False},
]


def test_each_usual_request_gets_its_text_to_the_registered_model(registered, scored):
    for body in REQUESTS:
        with watching_prompts() as prompts:
            assert (post(registered, body), prompts) == ([scored[1]], [scored[0]]), body
    assert post(registered, f"prompt\n{WORD}\n", "text/csv") == [scored[1]]
    for given in (WORD, CHAT, [CHAT], pandas.DataFrame({"messages": [CHAT]}), pandas.Series([WORD])):
        assert registered.predict(given) == [scored[1]]
    short = post(registered, {"inputs": [WORD], "params": {"max_new_tokens": 2}})
    assert short == post(registered, {"prompt": WORD, "max_tokens": 2}) != [scored[1]]
    assert registered.metadata.signature.outputs and registered.metadata.signature.params


def test_a_served_row_has_its_own_system_prompt_and_tools(run, registered):
    reply = {"role": "assistant", "content": "no"}
    rows = [{"prompt": "cat", "system": "Mine"}, {"messages": [*CHAT, reply, *CHAT], "tools": OTHER_TOOLS}]
    with watching_prompts() as prompts:
        assert post(registered, {"dataframe_records": rows}) == run.generate(rows)
    first, second = sorted(
        map(tiny_data.tokenizer().decode, prompts[:2]), key=lambda text: "Mine" not in text
    )
    assert "Mine" in first and "look" in first and SYSTEM in second and "other" in second


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": [7]}, "7 is no prompt"),
        ({"inputs": [None]}, "None is no prompt"),
        ({"messages": []}, "cannot be used"),
        ({"inputs": [""]}, "empty"),
        ({"inputs": {"prompt": 7}}, "is no prompt"),
        ({"inputs": [{"role": "user"}]}, "empty"),
        ({"inputs": [{"role": "oracle", "content": "cat"}]}, "oracle"),
        ({"inputs": [*CHAT, {"content": "cat"}]}, "is no prompt"),
        ({"inputs": [{"system": "cat"}]}, "cannot tell which"),
        ({"inputs": [{"a": "cat", "b": "dog"}]}, "cannot tell which"),
        ({"inputs": {"prompt": ["cat", "dog"], "system": ["one"]}}, "differ in length"),
        ({"prompt": "cat", "messages": CHAT}, "has both"),
        ({"messages": CHAT, "top_p": 0.5}, 'cannot set "top_p"'),
        ({"messages": CHAT, "chat_template_kwargs": {"enable_thinking": True}}, "not see. Move it into"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]}, "only text"),
        ({"inputs": ["cat " * 300]}, "the context is 256"),
        ({"inputs": ["cat"], "params": {"max_new_tokens": -1}}, "above 0"),
    ],
)
def test_any_other_request_is_an_error(registered, body, message):
    with watching_prompts() as prompts, pytest.raises(MlflowException) as raised:
        post(registered, body)
    assert raised.value.get_http_status_code() == 400 and not prompts
    assert message in str(raised.value.__context__)


def test_models_of_two_releases_each_run_their_own_code(run, registered, scored, tmp_path, monkeypatch):
    model_code.copy_code(tmp_path / "source")
    (package,) = (tmp_path / "source").iterdir()
    for file in package.rglob("*.py"):
        text = file.read_text().replace(package.name, "workers")
        file.write_text(text.replace("[completion.text for", "[completion.text.upper() for"))
    monkeypatch.setattr(model_code, "_ROOT", package)
    saved = saved_for_mlflow(run, tmp_path / "later")
    with monkeypatch.context() as without_this_project:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("workers", "orchestrator")]:
            without_this_project.setitem(sys.modules, name, None)
        answers = mlflow.pyfunc.load_model(saved).predict(WORD), registered.predict(WORD)
    assert answers == ([scored[1].upper()], [scored[1]])
