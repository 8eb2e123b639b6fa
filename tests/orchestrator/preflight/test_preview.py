"""Files, rows and templates, as a user meets them through `orchestrator preview`."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import tiny as tiny_data
from tests.support.previews import THINKING, answers, chat, refusal
from tests.support.tiny import TEMPLATE

TYPED = ["NA", "None", "null", "007", "1.10", "TRUE"]


def test_the_reply_and_its_stop_token_are_trained_and_nothing_else(show):
    ((sequence,),) = show([{"prompt": "2+2?", "completion": "4"}])
    assert sequence["text"] == "<s><|user|>\n2+2?<|end|>\n<|assistant|>\n4<|end|>"
    assert sequence["trained"] == ["4<|end|>"]
    assert sequence["weights"] == [0] * (len(sequence["input_ids"]) - 2) + [1, 1]


def test_the_tokens_are_the_templates_own(show):
    row = chat("one", "two", "three", "red", system="sun")
    ((sequence,),) = show([row])
    assert (
        sequence["input_ids"] == tiny_data.tokenizer().apply_chat_template(row["messages"])["input_ids"][:-1]
    )
    assert sequence["trained"] == ["two<|end|>", "red<|end|>"]


@pytest.mark.parametrize("template", [TEMPLATE.replace("<|end|>", "</s>"), None], ids=["chat", "bare"])
def test_one_bos_and_one_trained_stop_token_though_pad_is_eos(show, template):
    overrides = [] if template else ["model.chat_template=none"]
    ((sequence,),) = show([{"prompt": "cat", "completion": "dog"}], *overrides, template=template)
    ids, weights = sequence["input_ids"], sequence["weights"]
    assert ids[0] == 0 and ids.count(0) == 1
    assert [token for token, weight in zip(ids, weights, strict=True) if weight].count(1) == 1
    assert (ids[-1], weights[-1]) == (1, 1)


@pytest.mark.parametrize("turns", [("one", "two", "cat", "dog"), ("cat", "cat", "cat", "cat")])
def test_each_reply_is_trained_in_the_context_that_inference_gives_it(show, turns):
    ((first, second),) = show([chat(*turns)], template=THINKING)
    assert first["trained"] == [f"<think></think>{turns[1]}<|end|>"]
    assert second["trained"] == [f"<think></think>{turns[3]}<|end|>"]
    assert second["text"].count("<think>") == 1


@pytest.mark.parametrize("bare", [True, False])
def test_a_token_never_spans_the_prompt_and_the_answer(show, bare):
    encode = lambda text: tiny_data.tokenizer().encode(text, add_special_tokens=False)  # noqa: E731
    assert encode("Answer: yes")[: len(encode("Answer: "))] != encode("Answer: ")  # the trap is set
    if bare:
        ((sequence,),) = show([{"prompt": "Answer: ", "completion": "yes"}], "model.chat_template=none")
        prompt = encode("<s>Answer: ")
    else:
        template = "{% for m in messages %}{{ m.content }}"
        template += "{{ 'Answer: ' if m.role == 'user' else '</s>' }}{% endfor %}"
        ((sequence,),) = show([chat("cat?", "yes")], template=template)
        prompt = encode("cat?Answer: ")
    assert sequence["input_ids"][: len(prompt)] == prompt
    assert sequence["trained"] == ["yes</s>"]


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (TEMPLATE.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"), "dog<|end|>"),
        (TEMPLATE.replace("<|end|>", "\n"), "dog</s>"),
        (TEMPLATE.replace("<|assistant|>\n{% endif", "<|assistant|>\n<think>{% endif"), "</think>dog<|end|>"),
    ],
    ids=["two end markers", "no end marker", "a forced opening"],
)
def test_a_reply_ends_in_exactly_one_stop_token(show, template, trained):
    assert show([chat("cat", "dog")], template=template)[0][0]["trained"] == [trained]


def test_train_on_chooses_what_is_trained(show):
    row = [chat("one", "two", "cat", "dog")]
    assert answers(show(row, "data.train_on=last")) == ["dog"]
    ((sequence,),) = show(row, "data.train_on=all")
    assert sequence["weights"] == [0] + [1] * (len(sequence["input_ids"]) - 1)


def test_plain_text_is_trained_whole(show):
    ((sequence,),) = show([{"id": 1, "text": "red sun"}])
    assert (sequence["text"], sequence["trained"]) == ("<s>red sun</s>", ["red sun</s>"])


def test_a_rows_own_system_prompt_wins_over_the_specs(show):
    rows = [chat("a", "b"), chat("a", "b", system="own"), chat("a", "b") | {"system": "column"}]
    texts = [example[0]["text"] for example in show(rows, "data.system=default")]
    assert [text.split("\n")[1] for text in texts] == ["default<|end|>", "own<|end|>", "column<|end|>"]


def test_template_options_reach_the_template(show):
    examples = show(
        [chat("a", "b")], "model.chat_template_kwargs.mood=calm", template="{{ mood }}" + TEMPLATE
    )
    assert examples[0][0]["text"].startswith("calm<s>")


@pytest.mark.parametrize("overlong", ["drop", "truncate"])
def test_a_row_with_no_room_for_its_answer_is_dropped_and_says_so(invoke, overlong):
    long, settings = (
        {"prompt": "?" * 100, "completion": "a"},
        ["data.max_length=32", f"data.overlong={overlong}"],
    )
    done = invoke([long, {"prompt": "a", "completion": "b"}], "--json", *settings)
    assert [json.loads(line)["row"] for line in done.stdout.splitlines()] == [1]
    assert (
        "Dropped (overlong)" in done.stderr and "line 1: 109 tokens, but data.max_length is 32" in done.stderr
    )
    done = invoke([long], *settings)
    assert done.exit_code == 2 and "every row was dropped" in done.stderr


def test_a_long_answer_is_cut_or_refused_as_asked(show, invoke):
    row = [{"prompt": "a", "completion": "?" * 300}]
    assert len(show(row, "data.max_length=32", "data.overlong=truncate")[0][0]["input_ids"]) == 32
    assert "the model's context is 256" in invoke(row, "data.overlong=error").stderr


@pytest.mark.parametrize("values", [TYPED, ["007", "1.10", "1e3"]], ids=["mixed", "all numeric"])
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.json", "rows.parquet"])
def test_cells_reach_the_tokenizer_as_typed(show, tmp_path, name, values):
    rows = [{"prompt": "q", "completion": value} for value in values]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    content = {
        "rows.csv": "\ufeffprompt,completion\r\n" + "".join(f"q,{value}\r\n" for value in values),
        "rows.jsonl": rows,
        "rows.json": json.dumps(rows, indent=2),
    }
    assert answers(show(content.get(name), name=name)) == values


def test_json_numbers_stay_as_written_and_objects_become_json(show):
    cells = ['"four"', "4", "1.10", "true", '{"a": "é"}']
    content = "".join(f'{{"question": "q", "answer": {cell}, "unused": {cell}}}\n' for cell in cells)
    assert answers(show(content)) == ["four", "4", "1.10", "true", '{"a": "é"}']


def test_parquet_holds_messages_and_numbers(show, tmp_path):
    pq.write_table(pa.Table.from_pylist([chat("a", "b")]), tmp_path / "chat.parquet")
    assert answers(show(None, name="chat.parquet")) == ["b"]
    table = pa.table({"prompt": ["a"], "completion": pa.array([0.1], pa.float32()), "blob": [b"\xff"]})
    pq.write_table(table, tmp_path / "numbers.parquet")
    assert answers(show(None, name="numbers.parquet")) == ["0.1"]


def test_quoted_newlines_stay_in_their_cell(show):
    assert answers(show('prompt,completion\n\nq,"a\n""b"",\nc"\nq,d\n', name="rows.csv")) == [
        'a\n"b",\nc',
        "d",
    ]


@pytest.mark.parametrize("pattern", ["parts", "parts/*.jsonl"])
def test_a_folder_or_a_glob_is_read_in_name_order(show, tmp_path, pattern):
    (tmp_path / "parts").mkdir()
    for letter in "ba":
        tiny_data.write_jsonl(tmp_path / f"parts/{letter}.jsonl", [chat("q", letter)])
    assert answers(show(None, name=pattern)) == ["a", "b"]


GOOD = '{"prompt": "a", "completion": "b"}\n'
BAD_ROWS = [
    (
        "rows.csv",
        'prompt,completion\n"a\nb",c\nd,\n',
        'rows.csv line 4: column "completion" is empty. Fill it in',
    ),
    ("rows.csv", "prompt,completion\na,b\nc,d,e\n", "line 3: 3 cells, but the header has 2"),
    ("rows.jsonl", "{oops\n" + GOOD, "line 1: not valid JSON"),
    ("rows.jsonl", GOOD + "[1]\n", "line 2: the row is not a JSON object"),
    ("rows.jsonl", GOOD + '{"prompt": "a"}', 'line 2: column "completion" is missing'),
    (
        "rows.json",
        f'[\n{GOOD},\n{{"prompt": "a", "completion": null}}]',
        'line 4: column "completion" is empty',
    ),
    ("rows.jsonl", [chat("a", "b"), chat("a")], "no assistant message follows"),
    ("rows.jsonl", [chat("a", "b"), chat("a", "b") | {"tools": [{}]}], "has a tool with no name"),
    ("rows.jsonl", [chat("a", "b"), {"messages": [{"role": "narrator", "content": "a"}]}], '"narrator"'),
    (
        "rows.jsonl",
        [chat("a", "b"), {"messages": [{"role": "user", "content": "a", "weight": 0.5}]}],
        '"weight"',
    ),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_ROWS)
def test_a_bad_row_stops_the_job_or_is_reported_as_dropped(invoke, name, content, message):
    done = invoke(content, name=name)
    assert done.exit_code == 2
    assert message in done.stderr and done.stderr.endswith("or set data.bad_rows: skip.\n")
    done = invoke(content, "--json", "data.bad_rows=skip", name=name)
    assert (done.exit_code, len(done.stdout.splitlines()), done.stderr.count("Dropped")) == (0, 1, 1)


@pytest.mark.parametrize(
    ("name", "content", "arguments", "message"),
    [
        ("job.jsonl", None, [], "does not exist. Did you mean job.json?"),
        ("rows.docx", "", [], "not a known kind of data file"),
        ("rows.xlsx", "", [], "not a readable workbook"),
        ("rows.csv", "prompt,completion\n", [], "has no rows"),
        ("rows.csv", "a,a\n1,2\n", [], 'two columns are named "a"'),
        ("rows.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', [], "line 3: broken quoting"),
        ("rows.csv", b"prompt,completion\n\xe2\xee\xef\xf0\xee\xf1,b\n", [], "Save it as UTF-8"),
        ("rows.csv.gz", gzip.compress(b"prompt,completion\na,b\n")[:-9], [], "cannot be read"),
        ("rows.csv", "text,category\na,b\n", [], "such as {prompt: text, completion: category}"),
        ("rows.csv", "question,prompt,answer\na,b,c\n", [], "cannot tell which"),
        (
            "rows.csv",
            "text,label\na,b\n",
            ["data.columns={prompt: text, completion: lable}"],
            'mean "label"?',
        ),
        ("rows.json", f"[{GOOD}\n{GOOD}]", [], "line 3: not valid JSON"),
        ("rows.json", f"[{GOOD},", [], "not valid JSON"),
        ("rows.parquet", "not parquet", [], "not readable Parquet"),
        (
            "rows.jsonl",
            [chat("a", "b", system="c")],
            ["model.chat_template=none"],
            "there is no chat template",
        ),
    ],
)
def test_a_bad_file_exits_2_with_one_message(invoke, name, content, arguments, message):
    done = invoke(content, *arguments, name=name)
    assert done.exit_code == 2
    assert message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            "leaves out the system message",
        ),
        ("{{ raise_exception('No system role') }}", "refuses this conversation (No system role)"),
        ("{% for %}", "model.chat_template line 1"),
    ],
)
def test_a_template_that_cannot_show_a_row_is_reported(invoke, template, message):
    done = invoke([chat("a", "b", system="c")], template=template)
    assert done.exit_code == 2 and message in done.stderr


def test_without_colour_the_trained_text_is_bracketed_and_shown_as_text(invoke):
    done = invoke([{"prompt": "[red]a\x1b[2J", "completion": "b", "note": "c"}])
    assert "[red]a\\x1b[2J" in done.stdout and "⟦b<|end|>⟧" in done.stdout
    assert "does not see: note" in done.stderr


def test_rows_beyond_the_models_context_are_not_blamed_on_max_length(invoke):
    assert "Use a model with a longer context" in refusal(invoke([chat("cat " * 300, "a")]))
