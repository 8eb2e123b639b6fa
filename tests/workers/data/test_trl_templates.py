"""Every template that TRL ships keeps the three rules for each kind of row, or refuses it with a reason."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from tests.support import tiny
from tests.support.template_rules import (
    ASK,
    CHATS,
    check_rules,
    encoder_for,
    renderings,
    reply,
    result,
    tools_of,
    trained_spans,
    user,
    written_as,
)
from workers.data.example import TokenSequence
from workers.data.tokenize.encode import Dropped
from workers.data.tokenize.stops import set_model_stops
from workers.errors import InputError

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}

# The models' stop tokens, and two that are ordinary markers in other families.
STOPS = """
    </s> <|im_end|> <|END_OF_TURN_TOKEN|> <｜end▁of▁sentence｜> <turn|> <|tool_response> <end_of_turn>
    <|observation|> <|return|> <|call|> <end_of_utterance> <|content_model_end_sampling|> </assistant>
    <|eot_id|> <|eom_id|> <|eot|>
""".split()  # noqa: RUF001, SIM905
OWN_STOPS = {"glm": "<|user|>", "phi": "<|end|>"}

CALLS = {"call", "call with no tools", "text and call", "two calls", "reasoned call", "inline call"}
REASONED = {"reasoning", "thinking", "reasoned call", "reasoned pair"}
INLINE = {"inline", "inline call"}
# The cause of each refusal, the rows that get it, and the templates that give it. The first that applies
# counts. A name stands for TRL's training variant too, unless it ends with "!".
REFUSALS = [
    (
        "leaves out the row's tools",
        CALLS - {"call with no tools"},
        """deepseek_r1_distill_training deepseek_r1_distill_v2_training deepseekv3 deepseekv3_v2
        deepseekv3_v3_training deepseekv3_v4 deepseekv3_v5 deepseekv3_v6""",
    ),
    (
        "leaves out (a call to a tool|the row's tools)",
        CALLS,
        """cohere cohere2 gemma gemma3 idefics2
        idefics3 lfm2 lfm2_v3 llama3 llama3_1_v2 llava_next mistral mistral_v2 mistral_v3 olmo3_think
        olmo3_think_v2 olmo3_think_v3 phi3 phi3_5 phi4 phi4_mini phi4_mini_reasoning qwen2 qwen2_5_vl
        qwen2_base smollm2 smolvlm smolvlm_v2""",
    ),
    # These show a call only if its content is None, which transformers removes.
    (
        "leaves out (a call|the row's tools)",
        CALLS,
        "deepseek_r1_distill! deepseek_r1_distill_v2! deepseekv3_v3!",
    ),
    ("leaves out the text beside a call", {"text and call"}, "muse_glimmer muse_glimmer_v2"),
    ("leaves out the text beside a call", {"text and call", "inline call"}, "llama3_1 llama3_2"),
    ("leaves out one of a reply's several calls", {"two calls"}, "gptoss"),
    ("only supports single tool-calls", {"two calls"}, "llama3_1 llama3_2"),
    (
        "has thinking turned off",
        REASONED | INLINE,
        """deepseekv3_v5 deepseekv3_v6 gemma4_v6 gemma4_v7 gemma4_v8 gemma4_v9 gemma4_v10 laguna laguna_v2
        laguna_v3 qwen3_5_nothink""",
    ),
    (
        'has "reasoning_content", which the chat template leaves out',
        REASONED,
        """cohere cohere2 deepseek_r1_distill_v2_training deepseekv3_v2_training deepseekv3_v3 deepseekv3_v4
        gemma gemma3 gemma4_v2 idefics2 idefics3 lfm2 lfm2_v2 lfm2_v3 llama3 llama3_1 llama3_1_v2 llama3_2
        llava_next mistral mistral_v2 mistral_v3 olmo3_instruct olmo3_instruct_v2 olmo3_instruct_v3 phi3
        phi3_5 phi4 phi4_mini phi4_mini_reasoning qwen2 qwen2_5 qwen2_5_base qwen2_5_v2 qwen2_5_vl
        qwen2_base qwen3_coder qwen3_coder_next qwen3_coder_v2 qwen3_instruct_2507 qwen3_vl smollm2 smolvlm
        smolvlm_v2""",
    ),
]

# Each row's chat, and the form of its reasoning.
ROWS = {name: (messages, "reasoning_content") for name, messages in CHATS.items()} | {
    "thinking": (CHATS["reasoning"], "thinking"),
    "inline": (CHATS["reasoning"], "inline"),
    "inline call": (CHATS["reasoned call"], "inline"),
    "call with no tools": (CHATS["call"], "reasoning_content"),
}
PAIRS = {
    "pair": [[*CHATS["turns"][:3], reply(text)] for text in ("Downhill.", "No idea.")],
    "reasoned pair": [[ASK, reply("Uphill.", "Rails climb there.")], [ASK, reply("No idea.", "Why bother?")]],
}


def refusal_of(name, row):
    names = {f"{name}!", name, name.removesuffix("_training")}
    return next((cause for cause, rows, by in REFUSALS if row in rows and names & {*by.split()}), None)


@cache
def _tokenizer():
    tokenizer = tiny.tokenizer()
    tags = r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</?think>|</?tool_call>|\[/?[A-Z_]{4,}\]"
    tokenizer.add_tokens(sorted({*STOPS, *re.findall(tags, "".join(SOURCES.values()))}), special_tokens=True)
    return tokenizer


def model_of(name, variables=None):
    """The one tokenizer, with this template and its model's stop tokens."""
    tokenizer = _tokenizer()
    stops = STOPS + [stop for family, stop in OWN_STOPS.items() if name.startswith(family)]
    tokenizer.chat_template, tokenizer.init_kwargs["chat_template_kwargs"] = SOURCES[name], variables or {}
    set_model_stops(tokenizer, tokenizer.convert_tokens_to_ids(stops))
    return tokenizer, stops


def try_rows(name, rows, variables=None):
    """Checks the rules for the rows that are kept. Returns why each other one is not."""
    tokenizer, stops = model_of(name, variables)
    sft, dpo = encoder_for(tokenizer), encoder_for(tokenizer, "dpo")
    refused, trained = {}, {}
    for row in rows:
        if row in PAIRS:
            outcome = dpo(chosen=PAIRS[row][0], rejected=PAIRS[row][1])
        else:
            messages, form = ROWS[row]
            tools = None if row == "call with no tools" else tools_of(messages)
            outcome = sft(messages=written_as(messages, form), tools=tools)
        if isinstance(outcome, Dropped):
            refused[row] = outcome.detail
        elif row in PAIRS:
            for side, sequence in zip(PAIRS[row], outcome.example.sequences, strict=True):
                check_rules(tokenizer, stops, side, None, [sequence], first=len(side) - 1)
        elif form == "inline" and "reasoning" in refused:  # to this template, think tags are ordinary text
            spans = trained_spans(tokenizer, outcome.example.sequences)
            assert all(
                turn["content"] in text
                for turn, (_, text) in zip(written_as(messages, form)[1::2], spans, strict=True)
            )
        else:
            trained[row] = "".join(
                "".join(check_rules(tokenizer, stops, messages, tools, outcome.example.sequences)).split()
            )
    assert len({trained.get(row) for row in ("reasoning", "thinking", "inline")}) == 1
    return refused


def cases(names):
    """Leaves the variants of each template to the acceptance run."""
    variant = re.compile(r"_training|_v\d+$")
    return [
        pytest.param(name, marks=pytest.mark.acceptance if variant.search(name) else ()) for name in names
    ]


@pytest.mark.parametrize("name", cases(SOURCES))
def test_each_row_keeps_the_rules_or_is_refused_for_a_known_reason(name):
    refused = try_rows(name, [*ROWS, *PAIRS])
    expected = {row: cause for row in [*ROWS, *PAIRS] if (cause := refusal_of(name, row))}
    assert refused.keys() == expected.keys(), refused
    assert all(re.search(cause, refused[row]) for row, cause in expected.items()), refused

    tokenizer, _ = model_of(name)
    (prompt,) = encoder_for(tokenizer, "grpo")(
        messages=[*CHATS["turns"][:3], reply("South.", "Hm.")]
    ).example.sequences
    assert tokenizer.decode(prompt.ids.tolist()) in renderings(tokenizer, CHATS["turns"][:3], None, True)


@pytest.mark.parametrize("name", cases(name for name in SOURCES if refusal_of(name, "inline")))
def test_where_thinking_is_off_the_advice_makes_reasoning_train(name):
    with pytest.raises(InputError, match="chat_template_kwargs") as refusal:
        encoder_for(model_of(name)[0], bad_rows="error")(messages=CHATS["reasoning"])
    advice = yaml.safe_load(re.search(r"\{.*\}", str(refusal.value))[0])
    assert advice == {"thinking" if name.startswith("deepseek") else "enable_thinking": True}
    rows = [row for row in [*ROWS, *PAIRS] if refusal_of(name, row) in (None, "has thinking turned off")]
    assert not try_rows(name, rows, advice)


@pytest.mark.acceptance
@pytest.mark.parametrize("name", SOURCES)
def test_every_reply_of_a_long_chat_keeps_the_rules(name):
    """Reasoning and calls come only here and there, so that most replies take the linear path."""
    tokenizer, stops = model_of(name)
    thinks, calls = (not refusal_of(name, row) for row in ("reasoning", "call"))
    for late in (False, True):
        messages = []
        for turn in range(14):
            reasoning = f"Weigh {turn}." if thinks and late and turn == 10 else None
            messages.append(user(f"Stop {turn}?"))
            if calls and late and turn in (9, 10):
                messages += [reply("", reasoning, [f"Line{turn}"]), result(f"At {turn}", f"Line{turn}")]
            messages.append(reply(f"Platform {turn}.", reasoning))
        kept = encoder_for(tokenizer)(messages=messages, tools=tools_of(messages))
        check_rules(tokenizer, stops, messages, tools_of(messages), kept.example.sequences)


def test_the_counts_in_the_manual_are_those_of_the_table():
    names = {name.rstrip("!") for *_, by in REFUSALS for name in by.split()}
    assert names <= SOURCES.keys()
    rows = [*ROWS, *PAIRS, "prompt"]
    refusals = sum(bool(refusal_of(name, row)) for name in SOURCES for row in rows)
    manual = " ".join((Path(__file__).parents[3] / "docs/templates.md").read_text("utf-8").split())
    counts = f"{len(SOURCES)} templates", f"{len(SOURCES) * len(rows):,} rows", f"{refusals} are refused"
    assert all(count in manual for count in counts), counts


@pytest.mark.parametrize(
    ("sequence", "fault"),
    [
        (["<think>\n", "Uphill.<|im_end|>"], "not one closed thought"),
        (["<think>\n", "\n</think>\n\nUphill.<|im_end|>\n"], "does not end at its first stop"),
        (["<think>\n", "\n</think>\n\nUphill.</s>"], "never writes"),
        (["<think>\n", "\n</think>\n\n<|im_end|>"], "text is lost"),
        (["", "<think>\n\n</think>\n\nUphill.<|im_end|>"], "not the prompt of inference"),
    ],
)
def test_the_checks_catch_a_breach_of_each_rule(sequence, fault):
    tokenizer, stops = model_of("qwen3_5_think")
    header = f"<|im_start|>user\n{ASK['content']}<|im_end|>\n<|im_start|>assistant\n"
    prefix, trained = (
        tokenizer.encode(text, add_special_tokens=False) for text in (header + sequence[0], sequence[1])
    )
    made = TokenSequence.of(prefix + trained, [0.0] * len(prefix) + [1.0] * len(trained))
    with pytest.raises(AssertionError, match=fault):
        check_rules(tokenizer, stops, CHATS["plain"], None, [made])
