"""What a GGUF export decides before llama.cpp runs. tests/acceptance/test_gguf.py runs it, and Ollama."""

import sys

import psutil
import pytest

import orchestrator as orc
from orchestrator.inference.gguf.chats import Request
from orchestrator.inference.gguf.layout import SYSTEM_MARK, Step, find_layout
from orchestrator.inference.gguf.options import check_gguf_options
from orchestrator.inference.gguf.prompting import plan_prompting
from orchestrator.inference.gguf.questions import read_questions
from orchestrator.inference.gguf.tools import (
    CHECKOUT_VARIABLE,
    CONVERTER,
    QUANTIZER,
    SERVER,
    find_tools,
    run_to_end,
    running,
)
from orchestrator.inference.load import ModelLoader
from orchestrator.inference.model_source import open_source
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from workers.errors import InputError, RunError


def user(text):
    return {"role": "user", "content": text}


def loader_of(run):
    with open_source(run) as source:
        return ModelLoader(source)


@pytest.fixture
def no_tools(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv(CHECKOUT_VARIABLE, raising=False)


def place(folder, *names, mode=0o755):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch(mode)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gguf": "q4"}, "Use one of f16, q8_0, q4_k_m"),
        ({"gguf": ""}, "Use one of"),
        ({"gguf": True}, "Use one of"),
        ({"gguf": "f16", "dtype": "bf16"}, "Remove --dtype"),
        ({"gguf": "f16", "rows": -1}, "rows is -1"),
        ({"gguf": "f16", "rows": 0, "data": "a.csv"}, "would not be read"),
        ({"rows": 0}, "--rows is for a GGUF export"),
        ({"data": "a.csv"}, "--data is for a GGUF export"),
        ({"llama_cpp": "."}, "--llama-cpp is for a GGUF export"),
    ],
)
def test_options_are_refused_before_the_run_is_opened(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        orc.export(tmp_path / "no-run", tmp_path / "out", **options)


def test_the_type_may_be_in_capitals():
    assert check_gguf_options("Q4_K_M", None, None, None, None) == "q4_k_m"


def test_one_message_names_every_missing_tool_and_how_to_get_it(trained, tmp_path, no_tools):
    with pytest.raises(InputError) as refused:
        orc.export(trained, tmp_path / "out", gguf="q8_0")
    for words in (CONVERTER, QUANTIZER, SERVER, "pip download", "conda-forge llama.cpp"):
        assert words in str(refused.value)
    assert not (tmp_path / "out").exists()
    place(tmp_path / "bin", QUANTIZER, SERVER)
    with pytest.raises(InputError, match=f"PATH: {CONVERTER}.\n") as refused:
        find_tools(None, with_server=True)
    assert "conda-forge" not in str(refused.value)


def test_tools_come_from_the_option_then_the_variable_then_the_path(tmp_path, no_tools, monkeypatch):
    place(tmp_path / "bin", CONVERTER, QUANTIZER)
    for name in ("named", "set"):
        place(tmp_path / name, CONVERTER, mode=0o644)
    place(tmp_path / "named/build/bin", QUANTIZER, SERVER)
    assert find_tools(None, with_server=False).converter == tmp_path / "bin" / CONVERTER
    monkeypatch.setenv(CHECKOUT_VARIABLE, str(tmp_path / "set"))
    tools = find_tools(None, with_server=False)
    assert (tools.converter.parent.name, tools.quantizer.parent.name, tools.server) == ("set", "bin", None)
    assert find_tools(tmp_path / "named", with_server=True).server == tmp_path / "named/build/bin" / SERVER
    with pytest.raises(InputError, match=r"--llama-cpp is .* not a folder"):
        find_tools(tmp_path / "nowhere", with_server=True)


def test_a_model_of_images_is_refused(seeing, tmp_path, no_tools):

    with pytest.raises(InputError, match=r"takes images.*--mmproj"):
        orc.export(seeing(), tmp_path / "out", gguf="f16")


def test_a_program_ends_with_its_block_and_its_error_is_quoted():
    sleeping = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
    with pytest.raises(KeyboardInterrupt), running("sleep", sleeping, {}) as program:
        assert psutil.pid_exists(program.process.pid)
        raise KeyboardInterrupt
    assert not psutil.pid_exists(program.process.pid)
    with pytest.raises(RunError, match=r"(?s)tool failed.*ZeroDivisionError.*Mend it"):
        run_to_end("tool", [sys.executable, "-S", "-c", "1 / 0"], "Mend it.")


def layout_of(each_message):
    template = (
        f"{{% for m in messages %}}<|{{{{ m.role }}}}|>{each_message}<|end|>{{% endfor %}}<|assistant|>"
    )
    return find_layout(tiny_data.tokenizer(template), [], has_system=True)


def test_the_texts_between_messages_are_found_by_rendering():
    layout = layout_of("{{ m.content | trim if m.role == 'user' else m.content }}")
    assert layout.texts[Step("", "user", True, True)] == f"<|system|>{SYSTEM_MARK}<|end|><|user|>"
    assert layout.texts[Step("assistant", "user", False, False)] == "<|end|><|user|>"
    assert (layout.trimmed, layout.inexact) == ({"user": "strip"}, ())


@pytest.mark.parametrize(
    ("each_message", "inexact"),
    [
        ("{{ loop.index }} {{ m.content }}", "a chat of several turns"),
        ("{{ m.content | tojson }}", "quotes, tags or line breaks in a message of the role user"),
        ("{{ m.content.lstrip() }}", "whitespace around a message of the role user"),
        ("{{ m.content }} {{ m.content }}", "a prompt"),
    ],
)
def test_a_template_that_ollamas_cannot_match_is_reported(each_message, inexact):
    assert inexact in layout_of(each_message).inexact


def test_the_modelfile_has_the_runs_settings_and_leaves_bos_to_the_tokenizer(trained):
    prompting = plan_prompting(loader := loader_of(trained), "model.gguf")
    lines = prompting.modelfile.splitlines()
    settings = ("temperature 0", "repeat_penalty 1", "num_predict 6", 'stop "<|end|>"', 'stop "</s>"')
    assert {'SYSTEM """sun"""', *(f"PARAMETER {setting}" for setting in settings)} <= set(lines)
    assert prompting.added_bos == [0] and "<s>" not in prompting.modelfile
    assert prompting.stop_id == loader.tokenizer.convert_tokens_to_ids("<|end|>")


def test_rows_are_asked_without_the_defaults_and_with_their_own_history(tiny, tmp_path):
    history = [user("red"), {"role": "assistant", "content": "one"}, user("blue")]
    rows = [
        {"messages": [*chat, {"role": "assistant", "content": "two"}]} for chat in (history, [user("cat")])
    ]
    settings = {"data.system": "sun", "train.max_steps": 1}
    loader = loader_of(finished_run(tiny(), tmp_path, settings, rows, rows, reads_files=True))
    questions = read_questions(loader, None, 100)
    assert sorted(questions.requests, key=repr) == [Request([user("cat")], []), Request(history, [])]
    assert questions.score_names == ["exact_match"]
    assert read_questions(loader, None, 1).rows.unused == 1
    (tmp_path / "eval.jsonl").unlink()
    assert sorted(read_questions(loader, None, 100).requests, key=repr) == [None, Request([user("cat")], [])]
