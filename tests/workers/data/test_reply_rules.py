"""Whatever a template does to a finished chat, a reply is trained whole, as it must follow its prompt."""

import json
import re
import shutil

import pytest

from tests.support import tiny as tiny_data
from tests.support.previews import answers, chat, refusal
from tests.support.template_rules import (
    AGAIN,
    ASK,
    CHATS,
    TOOLS,
    encoder_for,
    reply,
    result,
    tools_of,
    trained_spans,
    user,
    written_as,
)
from workers.data.tokenize.encode import Dropped
from workers.data.tokenize.render import Renderer
from workers.data.tokenize.stops import set_model_stops
from workers.errors import InputError

ARGUMENTS = "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} " + ARGUMENTS + "]{% endfor %}"
FORMS = ["reasoning_content", "thinking", "reasoning", "inline"]
THOUGHT = [ASK, reply("Uphill.", "Rails climb.")]


def template(body="{{ m.content }}", prompt="", calls=CALLS, end="<|end|>\n", after=""):
    """Writes a reply as `body`, its calls and `end`. The generation prompt ends with `prompt`."""
    header = "<|assistant|>\n{{ '' }}"
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}"
        + header + body + calls + end
        + "{% else %}<|{{ m.role }}|>\n{{ m.content }}" + end + "{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}" + header + prompt + "{% endif %}" + after
    )  # fmt: skip


def tokenizer_of(source, stops=(), **variables):
    tokenizer = tiny_data.tokenizer(source, chat_template_kwargs=variables)
    tokenizer.add_tokens(["<|tool|>", "<|say|>", "<|said|>", "<|act|>"], special_tokens=True)
    set_model_stops(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)))
    return tokenizer


def spans(source, messages, stops=(), variables=None, **data):
    tokenizer = tokenizer_of(source, stops, **variables or {})
    kept = encoder_for(tokenizer, bad_rows="error", **data)(messages=messages, tools=tools_of(messages))
    return trained_spans(tokenizer, kept.example.sequences)


def trained(*arguments, **options):
    return [text for _, text in spans(*arguments, **options)]


STRIPS = template("{{ m.content.rpartition('</think>')[2] }}")


@pytest.mark.parametrize("form", FORMS)
def test_reasoning_that_the_template_strips_is_trained_and_hidden_from_later_turns(form):
    (_, first), (prefix, second) = spans(STRIPS, written_as(CHATS["reasoning"], form))
    assert first == "<think>Rails climb there.</think>Uphill.<|end|>"
    assert second == "<think>Water lies low.</think>Downhill.<|end|>"
    assert "Uphill." in prefix and "Rails" not in prefix


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (STRIPS, "<think>\nRails.\n</think>\n\nUphill."),
        (STRIPS, "<think>a</think>b</think>c"),
        (STRIPS, "<think>\n\n</think>Uphill."),
        (STRIPS, "Write <think> and then </think>, twice."),
        (template("{{ m.content.split('##')[0] }}"), "Uphill. ## Then left."),
    ],
)
def test_no_text_of_a_reply_is_lost_to_the_templates_splitting(source, text):
    assert trained(source, [ASK, reply(text)]) == [text + "<|end|>"]


def test_a_template_may_trim_or_escape_a_reply():
    assert trained(template("{{ m.content | trim | tojson }}"), [ASK, reply(' a "b" ')]) == [
        '"a \\"b\\""<|end|>'
    ]


def test_training_on_all_tokens_keeps_the_reasoning_that_later_turns_hide():
    first, last = trained(STRIPS, CHATS["reasoning"], train_on="all")
    assert first == "<think>Rails climb there.</think>Uphill.<|end|>" and "Water lies low." in last
    assert len(trained(STRIPS, CHATS["turns"], train_on="all")) == 1


@pytest.mark.parametrize("body", ["", "</think>", "<think></think>", "<think>"])
def test_a_thought_that_the_prompt_opens_is_closed_once(body):
    source = template(body + "{{ m.content }}", prompt="<think>")
    assert trained(source, CHATS["call"]) == [
        "</think>[next_tram line=Amber]<|end|>",
        "</think>Wait here.<|end|>",
    ]
    for messages in (
        *(written_as(THOUGHT, form) for form in FORMS),
        [ASK, reply("Rails climb.</think>Uphill.")],
    ):
        assert trained(source, messages) == ["Rails climb.</think>Uphill.<|end|>"]


@pytest.mark.parametrize(
    ("opener", "closer", "body"),
    [
        ("<own:thought>", "</own:thought>", "{{ m.content }}"),
        ("[THINK]", "[/THINK]", "{{ m.content }}"),
        ("<|begin_muse|>", "<|end_muse|>", "<|end_muse|>{{ m.content }}"),
        ("<|muse|>", "<|/muse|>", "{{ m.content.split('<|/muse|>')[-1] }}"),
        ("[muse]", "[/muse]", "{{ '[muse]' ~ m.thinking ~ '[/muse]' if m.thinking }}{{ m.content }}"),
    ],
)
def test_a_thought_is_closed_in_the_tags_that_the_prompt_uses(opener, closer, body):
    source = template(body, opener)
    assert trained(source, CHATS["plain"]) == [f"{closer}Uphill.<|end|>"]
    for text in ("<think>Rails.</think>Up.", f"{opener}Rails.{closer}Up."):
        assert trained(source, [ASK, reply(text)]) == [f"Rails.{closer}Up.<|end|>"]


def test_tags_that_hold_the_answer_are_no_thought():
    assert trained(template("<out>{{ m.content }}</out>", "<out>"), CHATS["plain"]) == [
        "Uphill.</out><|end|>"
    ]


def test_a_tag_that_the_prompt_forces_is_no_thought_unless_the_template_closes_it_before_the_answer():
    source = "Answer between <out> and </out>." + template(prompt="<out>")
    assert trained(source, [ASK, reply("Up.</out>")]) == ["Up.</out><|end|>"]
    assert trained(source, CHATS["plain"]) == ["Uphill.<|end|>"]


def test_an_empty_pair_of_any_name_is_a_closed_thought():
    with pytest.raises(InputError, match="thinking turned off"):
        trained(template(prompt="<muse></muse>"), written_as(THOUGHT, "inline"))


@pytest.mark.parametrize("in_chats", ["Notes:", ""])
def test_a_thought_that_the_prompt_opens_without_tags_is_closed_as_the_template_would(in_chats):
    source = template(
        "{{ '" + in_chats + "' ~ m.thinking ~ '. Done. ' if m.thinking }}{{ m.content }}", "Notes:"
    )
    assert trained(source, CHATS["plain"]) == [". Done. Uphill.<|end|>"]


def test_a_thought_is_closed_once_if_the_prompt_writes_its_first_words():
    source = template(prompt="<think>\nWell, ")
    assert trained(source, CHATS["plain"]) == ["</think>Uphill.<|end|>"]
    assert trained(source, THOUGHT) == ["Rails climb.</think>Uphill.<|end|>"]


def test_a_thought_under_a_key_of_the_templates_own_is_not_closed_before_it_starts():
    source = template("<think>{{ m.musing }}</think>{{ m.content }}", "<think>")
    assert trained(source, [ASK, reply("Up.") | {"musing": "Rails."}]) == ["Rails.</think>Up.<|end|>"]


def test_other_tags_that_the_template_strips_lose_nothing():
    source = template("{{ m.content.split('</thought>')[-1] }}")
    assert trained(source, THOUGHT) == ["<thought>Rails climb.</thought>Uphill.<|end|>"]
    messages = [ASK, reply("<muse>Rails.</muse>Up."), AGAIN, reply("Down.")]
    first, _ = trained(source.replace("thought", "muse"), messages, train_on="all")
    assert first == "<muse>Rails.</muse>Up.<|end|>"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "shown",
    ["m.thinking", "m.reasoning", "(m.content[0].thinking if m.content is not string)"],
    ids=["thinking", "reasoning", "a part"],
)
def test_reasoning_reaches_a_template_wherever_it_reads_it(shown, form):
    text = "{{ m.content if m.content is string else m.content[-1].text }}"
    source = template(f"{{% if {shown} %}}<plan>{{{{ {shown} }}}}</plan>{{% endif %}}{text}")
    assert trained(source, written_as(THOUGHT, form)) == ["<plan>Rails climb.</plan>Uphill.<|end|>"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("switch", ["enable_thinking", "may_reason"])
def test_reasoning_after_a_closed_thought_is_refused_with_the_variable_that_opens_it(switch, form):
    body = "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }}"
    source, messages = (
        template(body, f"{{{{ '<think></think>' if not {switch} }}}}"),
        written_as(THOUGHT, form),
    )
    advice = f"line 1: message 2 has reasoning, .* Set model.chat_template_kwargs: {{{switch}: true}}"
    with pytest.raises(InputError, match=advice):
        trained(source, messages)
    assert trained(source, messages, variables={switch: True}) == [
        "<think>Rails climb.</think>Uphill.<|end|>"
    ]
    assert trained(source, CHATS["plain"]) == ["Uphill.<|end|>"]

    encode = encoder_for(tokenizer := tokenizer_of(source), "grpo")  # whose reference is not trained
    assert tokenizer.decode(encode(messages=messages).example.sequences[0].ids.tolist()).endswith("</think>")
    pair = encoder_for(tokenizer, "dpo")(chosen=messages, rejected=CHATS["plain"])
    assert isinstance(pair, Dropped) and "thinking turned off" in pair.detail


def test_init_turns_thinking_on_for_rows_with_reasoning(tiny, tmp_path):
    from orchestrator.preflight.init_spec import write_initial_spec
    from orchestrator.specs import load_spec

    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        template(prompt="<think>{{ '</think>' if not enable_thinking }}")
    )
    for name, messages, variables in [("a", THOUGHT, {"enable_thinking": True}), ("b", CHATS["plain"], {})]:
        rows = tiny_data.write_jsonl(tmp_path / f"{name}.jsonl", [{"messages": messages}] * 3)
        path, _ = write_initial_spec(rows, str(model), tmp_path / f"{name}.yaml")
        assert load_spec(path).model.chat_template_kwargs == variables


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (reply("<think>Rails, and so"), "opens a thought, and never closes it"),
        (reply("<think>Rails.</think>Up.", "Roads."), "has its reasoning twice"),
        (reply("Up.", "Roads.") | {"thinking": "Rails."}, "has its reasoning twice"),
    ],
)
def test_a_reply_without_one_whole_thought_is_refused(message, cause):
    with pytest.raises(InputError, match=f"message 2 {cause}"):
        trained(STRIPS, [ASK, message])


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (reply("Up.", "<think>Rails.</think>"), "Rails.</think>Up."),
        (reply("<think>Rails.</think>Up.", "Rails."), "Rails.</think>Up."),
        (reply("<think>Rails.</think>Up.</think>Left."), "Rails.</think>Up.</think>Left."),
        (reply("End with </think>.", "Rails."), "Rails.</think>End with </think>."),
    ],
    ids=["wrapped", "given twice", "closed twice", "a mention"],
)
def test_stray_think_tags_neither_double_a_thought_nor_lose_it(message, text):
    source = template("</think>{{ m.content }}", prompt="<think>")
    assert trained(source, [ASK, message]) == [text + "<|end|>"]


def test_think_tags_are_ordinary_text_to_a_template_that_knows_no_reasoning():
    for text in ("<think>Rails.</think>Up.", "<think>Rails"):
        assert trained(template(), [ASK, reply(text)]) == [text + "<|end|>"]


NO_CLOSER = template(end="").replace("|>\n", "|>")


@pytest.mark.parametrize("stops", [["<|user|>", "<|tool|>"], []], ids=["listed", "unlisted"])
def test_the_next_roles_token_ends_a_reply_where_the_template_has_no_other(stops):
    messages = [*CHATS["call"], AGAIN, reply("Downhill.")]
    found = spans(NO_CLOSER, messages, stops)
    assert [text for _, text in found] == [
        "[next_tram line=Amber]<|tool|>",
        "Wait here.<|user|>",
        "Downhill.<|user|>",
    ]
    assert found[-1][0].startswith("".join(found[-2]))  # in one sequence
    tokenizer = tokenizer_of(NO_CLOSER, stops)
    ids = sorted(Renderer(tokenizer, "last").stop_ids)
    assert tokenizer.convert_ids_to_tokens(ids) == ["</s>", "<|user|>", "<|tool|>"]


def test_the_generation_configs_stop_tokens_decide_where_a_reply_ends(show, tiny, tmp_path):
    source, rows = template(end=" "), [chat("cat", "dog")]
    assert answers(show(rows, template=source)) == ["dog</s>"]
    model = shutil.copytree(tiny(), tmp_path / "model")
    stops = tiny_data.tokenizer().convert_tokens_to_ids(["</s>", "<|user|>"])
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*stops, 10**6]}))
    assert answers(show(rows, f"model.name={model}", template=source)) == ["dog <|user|>"]


@pytest.mark.parametrize("stops", [["<|end|>"], []], ids=["listed", "unlisted"])
@pytest.mark.parametrize("after", ["", "{{ '<|assistant|>\\n' if not add_generation_prompt }}"])
def test_a_reply_runs_through_its_inner_closer_to_the_end_of_its_turn_and_no_further(after, stops):
    source = template("{{ '<|act|>' if m.tool_calls else '<|say|>' ~ m.content ~ '<|said|>' }}", after=after)
    expected = ["<|act|>[next_tram line=Amber]<|end|>", "<|say|>Wait here.<|said|><|end|>"]
    assert trained(source, CHATS["call"], stops) == expected
    assert trained(source, CHATS["plain"], ["<|said|>"]) == ["<|say|>Uphill.<|said|>"]


def test_a_reply_that_generation_would_stop_inside_is_refused():
    source = template("{{ m.thinking ~ '<|said|>' if m.thinking }}{{ m.content }}")
    assert trained(source, THOUGHT) == ["Rails climb.<|said|>Uphill.<|end|>"]
    with pytest.raises(InputError, match="leaves out some of message 2, before its stop token"):
        trained(source, THOUGHT, ["<|said|>"])


def test_a_call_that_would_run_on_into_the_next_message_is_refused():
    source = template(calls=CALLS + "{{ '<|user|>Go on.' if m.tool_calls }}")
    with pytest.raises(InputError, match="no stop token between a call and the next message"):
        trained(source, CHATS["call"])


def test_a_stop_token_that_is_allowed_in_the_text_does_not_end_the_reply():
    assert trained(template(), [ASK, reply("a<|end|>b")], special_tokens="allow") == ["a<|end|>b<|end|>"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(prompt="Answer:"), "Uphill.<|end|>"),
        (template("Bot: {{ m.content }}", prompt="Model: "), "Uphill.<|end|>"),
        (template("<|say|>{{ m.content }}<|said|>", prompt="<|act|>"), "<|say|>Uphill.<|said|><|end|>"),
        (
            template().replace("{{ m.content }}", "{{ '~' if not loop.last }}{{ m.content }}"),
            "Uphill.<|end|>",
        ),
    ],
    ids=["a forced opening", "another header", "a wrapper", "a rewritten question"],
)
def test_a_reply_is_found_in_a_chat_that_does_not_begin_with_its_prompt(source, expected):
    prompt = tokenizer_of(source).apply_chat_template([ASK], tokenize=False, add_generation_prompt=True)
    assert spans(source, CHATS["plain"]) == [(prompt, expected)]


def test_reasoning_before_a_call_is_trained_though_the_final_reply_hides_it():
    is_over = "messages[-1].role == 'assistant' and not messages[-1].tool_calls"
    shown = f"m.thinking and (loop.last or not ({is_over}))"
    source = template(f"{{{{ '<think>' ~ m.thinking ~ '</think>' if {shown} }}}}{{{{ m.content }}}}")
    (_, call), (prefix, answer) = spans(source, CHATS["reasoned call"])
    assert call == "<think>Ask the timetable.</think>[next_tram line=Amber]<|end|>" and call in prefix
    assert answer == "<think>That is soon.</think>Wait here.<|end|>"


def test_a_calls_text_joins_its_reasoning_where_the_template_has_one_place_for_both():
    both = "{{ raise_exception('not both') if m.tool_calls and m.content and m.thinking }}"
    source = template(both + "{{ '<plan>' ~ m.thinking ~ '</plan>' if m.thinking }}{{ m.content }}")
    messages = [ASK, reply("One moment.", "Look.", ["Amber"])]
    assert trained(source, messages) == ["<plan>Look.\n\nOne moment.</plan>[next_tram line=Amber]<|end|>"]


def without_ids(messages):
    return json.loads(re.sub(r'"(id|tool_call_id)": "\w+", ', "", json.dumps(messages)))


@pytest.mark.parametrize(
    "messages", [CHATS["two calls"], without_ids(CHATS["two calls"])], ids=["long", "none"]
)
def test_ids_are_made_to_fit_and_still_link_each_result_to_its_call(messages):
    def nine(name):
        return f"{{{{ '#' ~ {name} if {name} | length == 9 else raise_exception('not nine') }}}}"

    source = template(calls=CALLS.replace("]", nine("c.id") + "]"))
    source = source.replace(
        "|>\n{{ m.content }}", "|>\n{% if m.role == 'tool' %}ID{% endif %}{{ m.content }}"
    )
    prefix, _ = spans(source.replace("ID", nine("m.tool_call_id")), messages)[1]
    ids = re.findall("#([A-Za-z0-9]{9})", prefix)
    assert len(set(ids)) == 2 and ids[:2] == ids[2:]


def test_a_tokenizers_separate_template_for_tools_is_the_one_that_calls_must_fit():
    checked = CALLS.replace("]", "{{ raise_exception('not nine') if c.id | length != 9 }}]")
    sources = {"default": tiny_data.TEMPLATE, "tool_use": template(calls=checked)}
    assert trained(sources, CHATS["call"])[0] == "[next_tram line=Amber]<|end|>"


def test_an_id_that_the_template_takes_is_kept():
    assert "call_for_Amber]" in trained(template(calls=CALLS.replace("]", "{{ c.id }}]")), CHATS["call"])[0]


def test_a_call_whose_name_would_be_lost_is_refused_unless_its_id_has_it(invoke):
    source = template(calls=CALLS.replace("c.function.name", "c.id"))
    row = {"messages": CHATS["call"], "tools": TOOLS}
    assert "line 1: the chat template leaves out the name of the tool" in refusal(
        invoke([row], template=source)
    )
    named = json.loads(json.dumps(CHATS["call"]).replace("call_for_Amber", "functions.next_tram:0"))
    assert trained(source, named)[0] == "[functions.next_tram:0 line=Amber]<|end|>"


def long_chat(odd_one):
    messages = [
        turn for number in range(30) for turn in (user(f"Stop {number}?"), reply(f"Platform {number}."))
    ]
    messages[41:42] = odd_one
    return messages


def test_each_reply_in_the_middle_of_a_long_chat_is_checked():
    call = [reply("", lines=["Amber Violet"]), result("Soon", "Amber Violet"), reply("Wait.")]
    assert "Amber Violet" in trained(template(), long_chat(call))[20]
    with pytest.raises(InputError, match='leaves out "Violet" of the call in message 42'):
        trained(template().replace("{{ value }}", "{{ value.split()[0] }}"), long_chat(call))

    found = trained(STRIPS, long_chat([reply("<think>Rails.</think>Up.")]))
    assert found[19:22] == ["Platform 19.<|end|>", "<think>Rails.</think>Up.<|end|>", "Platform 21.<|end|>"]
