"""A chat template that asks for today's date gets the day on which its run began, on any later day."""

import time
from datetime import date
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import orchestrator as orc
from orchestrator.dataprep.cache import fingerprint
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.driver.request import make_requests
from orchestrator.run_folder.folder import as_it_would_resume, read_identity
from tests.support import tiny as tiny_data
from tests.support.finished import finished_run
from tests.support.served import watching_prompts
from workers.model.template_preambles import fix_date

CHAT = [{"role": "user", "content": "cat"}]


@pytest.fixture
def travel(monkeypatch):
    """travel(zone) returns the day there. The two zones are 26 hours apart, so never on the same day."""

    def travel(zone):
        monkeypatch.setenv("TZ", {"west": "WWW12", "east": "EEE-14"}[zone])
        time.tzset()
        return date.today().isoformat()

    yield travel
    monkeypatch.undo()
    time.tzset()


def shards_key(spec):
    inputs = open_inputs(spec)
    return fingerprint(spec, {}, inputs.tokenizer, inputs.encoder.limit)


def test_a_run_keeps_its_day(tiny, tmp_path, travel):
    (template := tmp_path / "chat.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + tiny_data.TEMPLATE)
    first_day = travel("west")
    run = finished_run(tiny(), tmp_path, {"model.chat_template": str(template), "train.max_steps": 2})
    spec = orc.load_spec(Path(run.path, "spec.yaml"))
    first_key = shards_key(spec)

    next_day = travel("east")
    for same in (spec, orc.load_spec(spec, {"model.template_date": first_day})):
        (request,) = make_requests([same])
        assert request.folder.path == run.path
    assert make_requests([orc.load_spec(spec, {"model.template_date": next_day})])[0].folder.path != run.path
    assert shards_key(read_identity(request.folder).pinned(spec)) == first_key != shards_key(spec)
    assert as_it_would_resume(spec, request.sources)[0].model.template_date == first_day
    assert orc.evaluate(run, data=tmp_path / "eval.jsonl").scores["eval_loss"].tuned.value == pytest.approx(
        run.best.eval_loss, rel=1e-5
    )
    with watching_prompts() as prompts:
        run.generate("cat", max_new_tokens=1)
    saved = AutoTokenizer.from_pretrained(run.best.path)
    assert saved.decode(prompts[0]) == saved.apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    assert saved.decode(prompts[0]).startswith(first_day)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% set f = '%A, %B %-d' %}{{ strftime_now(f) }} {{ strftime_now('%H:%M') }}",
            "Thursday, March 4 00:00",
        ),
        ("{% macro m() %}{{ strftime_now('%j') | int - 1 }}{% endmacro %}{{ m() }}", "62"),
        ("  {% if strftime_now is defined %}\n {{ strftime_now('%d %b %y') }}{% endif %}", " 04 Mar 21"),
        (
            "{{ date_string | default(strftime_now('%d')) }} {{ given | default(strftime_now('%m')) }}",
            "04 mine",
        ),
    ],
)
def test_each_way_to_ask_for_the_date_gets_the_fixed_one(template, expected):
    tokenizer = tiny_data.tokenizer({"default": template, "tool_use": "undated"})
    for day in ("1999-12-31", "2021-03-04", None):
        fix_date(tokenizer, day)
    assert tokenizer.apply_chat_template(CHAT, tokenize=False, given="mine") == expected
    assert tokenizer.chat_template["tool_use"] == "undated"


def test_a_date_for_a_template_that_has_no_use_for_one_is_refused(tiny):
    tree = {"model": {"name": tiny(), "template_date": "2021-03-04"}, "data": {"train": "rows.jsonl"}}
    with pytest.raises(orc.InputError, match="never asks for today's date"):
        open_inputs(orc.load_spec(tree))
