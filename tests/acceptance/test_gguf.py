"""GGUF exports in real llama.cpp and real Ollama. docs/gguf.md says how to install both."""

import json
import shutil
import signal
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers

import orchestrator as orc
from orchestrator.inference.eval_data import held_out_examples
from orchestrator.inference.gguf.layout import find_layout
from orchestrator.inference.gguf.modelfile import render_modelfile
from orchestrator.inference.model_source import open_source
from tests.acceptance.test_real_models import ROOT, run_command
from tests.support import tiny as tiny_data
from tests.support.commands import eventually, is_alive, is_loopback, sockets, title
from tests.support.finished import finished_run
from tests.support.llama_cpp import running_llama_server, running_ollama, tools_or_skip
from tests.workers.data.test_trl_templates import SOURCES, model_of
from workers.data.example import BadRow
from workers.data.tokenize.chat_template import CALLING, QUESTION, RESULT, TOOL, ChatTemplate
from workers.data.tokenize.replies import ReplyRenderer
from workers.errors import InputError, RunError
from workers.generation.prompt_defaults import PromptDefaults

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = 'Say """ \n{{ .Prompt }} {% raw %} \\n `é`\u00a0👩\u200d🚀\r\n\t"""\nPARAMETER temperature 9\n"'
# Ends replies at a token that llama.cpp has no reason to stop at, and adds BOS, which the tokenizer does not.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}<issue_closed>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
LEARNS = {"train.lr": 0.005, "train.epochs": 50, "train.clip": 1.0, "train.keep_checkpoints": 1}
PROMPTS = ["red", "green", "blue", "sun"]
COLOURS = [{"prompt": word, "completion": f"{word} it is"} for word in PROMPTS]


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module", autouse=True)
def tools():
    return tools_or_skip()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """small(template) is a random model with a real tokenizer, since the converter knows no other."""

    def save(template):
        folder, tokenizer = tmp_path_factory.mktemp("small"), transformers.AutoTokenizer.from_pretrained(SMOL)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer), max_position_embeddings=4096, initializer_range=0.2, **sizes
        )
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save


def learned(model, folder, rows, settings=None):
    lora = {"lora.modules_to_save": ["lm_head"], "lora.r": 16, "lora.alpha": 16}
    return finished_run(model, folder, LEARNS | lora | (settings or {}), rows, rows, reads_files=True)


@pytest.fixture(scope="module")
def awkward(small, tmp_path_factory):
    """A run with a system prompt that is full of syntax, and a format, and its export."""
    folder = tmp_path_factory.mktemp("awkward")
    settings = {"data.system": AWKWARD, "data.format.prompt": 'É {{"q": "{prompt}"}}?'}
    run = learned(small(TEMPLATE), folder, COLOURS, settings | {"data.columns.completion": "completion"})
    return run, orc.export(run, folder / "out", gguf="F16")


def test_llama_server_answers_with_the_runs_defaults_and_stops_at_its_token(awkward, tmp_path):
    run, report = awkward
    check, trained = report.gguf.check, run.generate(PROMPTS)
    right = [answer == row["completion"] for answer, row in zip(trained, COLOURS, strict=True)]
    assert (check.same_prompts, check.answers.unchanged) == (4, 1)
    assert check.answers.scores["exact_match"].exported.value == sum(right) / 4 >= 0.5
    assert sorted(path.name for path in Path(report.path).iterdir()) == [
        "Modelfile",
        "README.md",
        "model-f16.gguf",
    ]
    with running_llama_server(report, tmp_path) as server:
        assert list(map(server.answer, PROMPTS)) == trained


def test_ollamas_prompt_is_trainings_whatever_the_system_prompt_has(awkward, ollama):
    run, report = awkward
    ollama.create("awkward", f"{report.path}/Modelfile")
    tokenizer, system = (
        transformers.AutoTokenizer.from_pretrained(run.best.path),
        {"role": "system", "content": AWKWARD},
    )
    for sent, meant in [
        ([user("red")], [system, user('É {"q": "red"}?')]),
        ([user('É {"q": "red"}?')], [system, user('É {"q": "red"}?')]),
        (
            [system | {"content": " Mine\n"}, user("{{ 1 }}")],
            [system | {"content": "Mine"}, user('É {"q": "{{ 1 }}"}?')],
        ),
        (
            [user("é"), reply(" b\n"), user("c")],
            [system, user('É {"q": "é"}?'), reply("b"), user('É {"q": "c"}?')],
        ),
    ]:
        text = tokenizer.apply_chat_template(meant, add_generation_prompt=True, tokenize=False)
        assert tokenizer.bos_token + ollama.rendered("awkward", sent) == text
        assert ollama.chat("awkward", sent)["prompt_eval_count"] == len(tokenizer.encode(text))
    assert [ollama.answer(prompt, model="awkward") for prompt in PROMPTS] == run.generate(PROMPTS)
    with pytest.raises(AssertionError, match="cannot be shown these roles"):
        ollama.rendered("awkward", [user("red"), RESULT])


@pytest.mark.parametrize("system", ['"Quoted" {{ .System }}\n\n\tlines \\n "', " # spaces ", 'a""\n""b'])
def test_a_system_prompt_in_the_modelfile_reaches_the_model_as_it_is(awkward, ollama, tmp_path, system):
    tokenizer = tiny_data.tokenizer()
    modelfile = modelfile_for(awkward, tokenizer, PromptDefaults(system=system), tmp_path)
    ollama.create("system", modelfile)
    assert ollama.post("/api/show", model="system")["system"] == system
    assert ollama.rendered("system", [user("a")]).startswith(f"<s><|system|>\n{system}<|end|>")


def modelfile_for(awkward, tokenizer, defaults, folder):
    """Another tokenizer's template, on weights that only have to load."""
    (folder / "model.gguf").symlink_to(Path(awkward[1].path, "model-f16.gguf"))
    layout = find_layout(tokenizer, defaults.tool_list, bool(defaults.system))
    (folder / "Modelfile").write_text(
        render_modelfile("model.gguf", layout, defaults, "", [], 1, 4096), "utf-8"
    )
    return folder / "Modelfile"


@pytest.mark.parametrize("tools_", [[], [TOOL]], ids=["plain", "tools"])
@pytest.mark.parametrize("name", [name for name in SOURCES if not name.endswith("_training")])
def test_each_of_trls_templates_renders_the_same_in_ollama_or_is_reported(
    awkward, ollama, tmp_path, name, tools_
):
    tokenizer, defaults = model_of(name)[0], PromptDefaults(tools=json.dumps(tools_) if tools_ else None)
    template, inexact = ChatTemplate(tokenizer), find_layout(tokenizer, tools_, False).inexact
    ollama.create("family", modelfile_for(awkward, tokenizer, defaults, tmp_path))
    turns = [(user if at % 2 == 0 else reply)(f' Turn {at}: "{{{{ é }}}}"\n') for at in range(9)]
    chats = [(turns[:count], turns[:count]) for count in (1, 3, 9)]
    if tools_ and not any("tool" in kind for kind in inexact):
        renderer = ReplyRenderer(template)
        call = renderer.stops.pattern.split(renderer.render(tools_, False, [QUESTION, CALLING]).reply)[0]
        chats.append(([turns[0], reply(call), RESULT], [turns[0], CALLING, RESULT]))
    assert all("tool" in kind for kind in inexact)
    system = {"role": "system", "content": " Be brief.\n"}
    for before, (sent, meant) in product([[], [system]], chats):
        try:
            expected = template.apply(before + meant, tools_, as_prompt=True)
        except BadRow:
            with pytest.raises(AssertionError, match="cannot be shown"):
                ollama.rendered("family", before + sent)
        else:
            assert ollama.rendered("family", before + sent) == expected


def test_chats_are_asked_with_their_own_history_and_tools_even_if_the_data_is_gone(small, tmp_path):
    calling = CALLING | {
        "tool_calls": [{"type": "function", "function": {"name": "Offered", "arguments": {"key": "é"}}}]
    }
    rows = [
        {
            "messages": [
                {"role": "system", "content": "Mine"},
                user("red"),
                reply("one"),
                user("sun"),
                reply("two"),
            ]
        },
        {"messages": [user("blue"), calling, RESULT | {"name": "Offered"}, reply("three")], "tools": [TOOL]},
        {"messages": [user("green"), reply("four")]},
    ]
    run = learned(small(SOURCES["qwen2_5"]), tmp_path, rows)
    whole = orc.export(run, tmp_path / "whole", gguf="f16").gguf
    assert (whole.check.same_prompts, whole.check.answers.unchanged) == (3, 1)
    assert whole.notes == [
        "Some rows bring their own tools. llama.cpp takes such requests, and Ollama refuses them."
    ]
    (tmp_path / "eval.jsonl").unlink()
    gone = orc.export(run, tmp_path / "gone", gguf="f16").gguf
    assert gone.check.same_prompts == 3 and "got 2 prompts as training rendered them" in gone.notes[0]


def test_a_model_without_a_chat_template_continues_the_text(small, ollama, tmp_path):
    settings = {"data.format.prompt": "Q: {prompt}\nA:", "data.columns.completion": "completion"}
    report = orc.export(
        learned(small(None), tmp_path, COLOURS, settings), tmp_path / "out", gguf="q8_0", rows=3
    )
    check = report.gguf.check
    assert (check.data.rows, check.data.unused, check.same_prompts, check.answers.unchanged) == (3, 1, 3, 1)
    assert "no chat template" in repr(report)
    ollama.create("plain", f"{report.path}/Modelfile")
    assert ollama.rendered("plain", [user("red")]) == "Q: red\nA:"
    assert ollama.answer("red", model="plain") == "red it is"


def test_plain_text_is_continued_from_its_start_and_has_no_score(small, tmp_path):
    rows = [{"text": "red green blue one two three"}, {"text": "cat dog yes no sun sun"}]
    check = orc.export(learned(small(None), tmp_path, rows), tmp_path / "out", gguf="f16").gguf.check
    assert (check.same_prompts, check.answers.unchanged, check.answers.scores) == (2, 1, {})


def test_the_grammar_holds_a_classifier_to_its_labels(small, tmp_path):
    labels = ["card", "card lost", 'say "é" \\ | #', "two\nlines"]
    rows = [
        {"prompt": row["prompt"], "completion": label} for row, label in zip(COLOURS, labels, strict=True)
    ]
    untrained = {"task": "classify", "train.epochs": 1, "train.lr": 1e-6}
    report = orc.export(learned(small(TEMPLATE), tmp_path, rows, untrained), tmp_path / "out", gguf="f16")
    free, held = report.gguf.check.answers, report.gguf.check.with_grammar
    assert list(free.scores) == ["accuracy", "macro_f1"] and free.scores["accuracy"].exported.value == 0
    assert not {answer.exported for answer in free.changed} & set(labels)
    with running_llama_server(report, tmp_path) as server:
        answers = [server.answer(row["prompt"]) for row in rows]
    assert set(answers) <= set(labels)
    assert held.scores["accuracy"].exported.value == sum(map(str.__eq__, answers, labels)) / 4

    (tmp_path / "well").mkdir()
    run = learned(small(TEMPLATE), tmp_path / "well", rows, {"task": "classify"})
    check = orc.export(run, tmp_path / "well/out", gguf="f16").gguf.check
    assert check.with_grammar.unchanged == check.with_grammar.scores["macro_f1"].exported.value == 1


def test_a_model_with_no_held_out_rows_is_asked_only_a_file(awkward, tmp_path):
    folder = orc.export(awkward[0], tmp_path / "adapter").path
    unasked = orc.export(folder, tmp_path / "unasked", gguf="q4_k_m")
    assert unasked.gguf.check is None and "no held-out rows. Name a file with --data" in repr(unasked)
    rows = [
        {"prompt": "red", "completion": awkward[0].generate("red")},
        {"prompt": "sun", "completion": "no"},
    ]
    answers = orc.export(folder, tmp_path / "asked", gguf="f16", data=rows).gguf.check.answers
    assert (answers.unchanged, answers.scores["exact_match"].exported.value) == (1, 0.5)


def test_what_the_converter_does_not_know_is_named_and_leaves_nothing(tiny, trained, tmp_path):
    with pytest.raises(InputError, match="does not know the architecture XGLMForCausalLM"):
        orc.export(tiny("xglm"), tmp_path / "out", gguf="f16")
    with pytest.raises(RunError, match=r"(?s)convert_hf_to_gguf.py failed.*pre-tokenizer was not recognized"):
        orc.export(trained, tmp_path / "out", gguf="f16")
    assert not list(tmp_path.iterdir())


def test_the_converter_runs_no_code_of_an_untrusted_model(small, tmp_path):
    folder = Path(shutil.copytree(small(TEMPLATE), tmp_path / "model"))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {
        "auto_map": {"AutoTokenizer": [None, "own.Own"]}
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert orc.export(folder, tmp_path / "out", gguf="f16", rows=0).kind == "gguf"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_an_export_that_is_ended_leaves_no_server_and_no_folder(awkward, command, tmp_path, ending):
    rows = [{"prompt": str(number), "completion": "a"} for number in range(2000)]
    data = tiny_data.write_jsonl(tmp_path / "many.jsonl", rows)
    running = command("export", awkward[0].path, "out", "--gguf", "f16", "--data", data, "--rows", 2000)
    listening = running.until(lambda: sockets(p for p in running.family() if "llama-server" in title(p)))
    family = running.family()
    running.process.send_signal(ending)
    running.process.wait()
    eventually(lambda: not any(map(is_alive, family)), 60)
    assert all(is_loopback(socket.laddr) for socket in listening) and not (tmp_path / "out").exists()


def more_reminders():
    """60 model-written prompts of the quickstart's kind, with tasks that it has not seen."""
    tasks = ["mow the lawn", "call the plumber", "buy stamps", "email Sofia", "clean the fridge"]
    times = ["on Thursday", "tomorrow", "in 10 minutes", "next week"]
    forms = ["Remind me to {} {}", "I need to {} {}", "Don't let me forget to {} {}"]
    return [
        {
            "prompt": form.format(task, when),
            "completion": json.dumps({"task": task, "when": when.removeprefix("on ")}),
        }
        for task, when, form in product(tasks, times, forms)
    ]


def measure(run, type_, ollama, folder, rows=None):
    """The shares of answers that llama-server and Ollama leave unchanged, asked as their users would."""
    report = orc.export(run, folder, gguf=type_, data=rows)
    if rows is None:
        with open_source(run) as source:
            examples = held_out_examples(source.origin, source.eval_spec(None, {}), None)
            rows = [{"prompt": example.prompt, "completion": example.reply} for example in examples]
    prompts = [row["prompt"] for row in rows]
    trained = run.generate(prompts)
    with running_llama_server(report, folder.parent) as server:
        answers = {"llama.cpp": [server.answer(prompt) for prompt in prompts]}
    ollama.create(type_, folder / "Modelfile")
    answers["Ollama"] = [ollama.chat(type_, [user(prompt)])["message"]["content"] for prompt in prompts]
    unchanged = {}
    for program, found in {"trained": trained, **answers}.items():
        unchanged[program] = sum(map(str.__eq__, found, trained)) / len(rows)
        right = sum(answer.strip() == row["completion"] for answer, row in zip(found, rows, strict=True))
        print(f"{type_}, {program}: {unchanged[program]:.1%} unchanged, {right} of {len(rows)} right")
    print(report)
    return report.gguf.check, unchanged


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    return run_command(tmp_path_factory.mktemp("quickstart"), ROOT / "configs/quickstart.yaml")


@pytest.mark.parametrize("rows", [None, more_reminders()], ids=["held-out", "more"])
@pytest.mark.parametrize("type_", ["f16", "q8_0", "q4_k_m"])
def test_the_quickstart_keeps_its_answers_at_f16_in_both_programs(quickstart, ollama, tmp_path, type_, rows):
    check, unchanged = measure(quickstart, type_, ollama, tmp_path / "out", rows)
    assert check.same_prompts == check.data.rows
    if type_ == "f16":
        assert min(unchanged.values()) >= 0.95 and check.answers.unchanged >= 0.95
