"""Preference pairs, bare prompts and documents, as `preview` and `check` show them."""

import json

import numpy as np
import pytest

import orchestrator as orc
from orchestrator.preflight.init_spec import write_initial_spec
from tests.support.previews import answers, refusal, texts
from tests.support.tiny import write_jsonl
from workers.data.shards.blocks import block_count, blocks_of

DPO, GRPO = ["task=dpo"], ["task=grpo", "objective.rewards=[valid_json]"]
CHECK = ("check", "--json")


def turns(*contents, first=0):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents, first)]


PAIRS = {
    "texts": {"prompt": "cat", "chosen": "yes", "rejected": "no"},
    "other names": {"Question": "cat", "chosen_response": "yes", "rejected_response": "no"},
    "alpaca": {"instruction": "cat", "input": "", "chosen": "yes", "rejected": "no"},
    "messages": {"prompt": turns("cat"), "chosen": turns("yes", first=1), "rejected": turns("no", first=1)},
    "openai": {
        "input": {"messages": turns("cat"), "tools": [], "parallel_tool_calls": True},
        "preferred_output": turns("yes", first=1),
        "non_preferred_output": turns("no", first=1),
    },
    "whole chats": {"chosen": turns("cat", "yes"), "rejected": turns("cat", "no")},
    "whole chats as text": {
        "chosen": json.dumps(turns("cat", "yes")),
        "rejected": json.dumps(turns("cat", "no")),
    },
    "whole chats beside a prompt": {
        "prompt": "cat",
        "chosen": turns("cat", "yes"),
        "rejected": turns("cat", "no"),
        "messages": turns("cat", "yes"),
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": "cat"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
}


@pytest.mark.parametrize("form", PAIRS)
def test_each_form_of_a_pair_gives_the_two_examples_that_sft_would(show, form):
    expected = show([{"prompt": "cat", "completion": answer} for answer in ("yes", "no")])
    assert show([PAIRS[form]], *DPO) == [[*expected[0], *expected[1]]]


def test_pairs_come_from_a_table_with_its_own_names(show):
    columns = "data.columns={prompt: q, chosen: good, rejected: bad}"
    assert answers(show("bad,q,good\nno,cat,yes\n", *DPO, columns, name="rows.csv")) == ["yes", "no"]


def test_replies_that_both_sides_share_are_not_trained(show):
    row = {"chosen": turns("cat", "one", "dog", "yes"), "rejected": turns("cat", "one", "dog", "no")}
    assert answers(show([row], *DPO)) == ["yes", "no"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIRS["texts"] | {"rejected": "yes"}, "are the same"),
        (PAIRS["texts"] | {"rejected": " "}, 'column "rejected" is empty'),
        ({"chosen": "yes", "rejected": "no"}, "there is no prompt"),
        ({"chosen": turns("cat", "yes"), "rejected": turns("dog", "no")}, "do not part at a reply"),
        (
            {"messages": turns("cat", "yes"), "chosen": "yes", "rejected": "no"},
            "not messages that await a reply",
        ),
        (PAIRS["whole chats"] | {"prompt": turns("dog", "one", "cat")}, 'without what is in "prompt"'),
        (PAIRS["whole chats"] | {"prompt": "dog"}, 'without what is in "prompt"'),
        (PAIRS["sharegpt"] | {"conversations": "cat"}, "not messages that await a reply"),
    ],
)
def test_a_pair_that_shows_no_preference_is_a_bad_row(invoke, row, message):
    assert message in (said := refusal(invoke([row], *DPO))) and "line 1" in said


@pytest.mark.slow
def test_a_pair_is_truncated_only_if_both_answers_and_their_difference_are_left(invoke):
    rows = [
        {"prompt": "cat", "chosen": "yes " * 30, "rejected": "no"},
        {"prompt": "dog", "chosen": "yes " * 30 + "one", "rejected": "yes " * 30 + "two"},
    ]
    done = invoke(
        rows, *DPO, "data.max_length=20", "data.overlong=truncate", "data.eval_fraction=0", command=CHECK
    )
    data = json.loads(done.stdout)["data"]
    assert (data["truncated"], data["dropped"]) == (1, {"overlong": 1})


@pytest.mark.parametrize("form", ["texts", "openai", "whole chats"])
def test_pairs_without_their_task_point_to_it(invoke, form):
    assert "set task: dpo" in refusal(invoke([PAIRS[form]]))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "cat"},
        {"question": "cat", "answer": "yes"},
        {"text": "cat"},
        {"question": "cat", "answer": None},
        {"messages": turns("cat"), "answer": "yes"},
        {"prompt": turns("cat"), "level": 3},
        {"messages": turns("cat")},
        {"messages": turns("cat", "yes")},
    ],
)
def test_a_prompt_is_what_sft_puts_before_the_reply(show, row):
    ((whole,),), ((prompt,),) = show([{"prompt": "cat", "completion": "yes"}]), show([row], *GRPO)
    assert prompt["input_ids"] == whole["input_ids"][: whole["weights"].index(1)] and not prompt["trained"]


@pytest.mark.slow
def test_a_reward_that_needs_a_reference_is_refused_before_training_without_one(invoke):
    done = invoke(
        [{"prompt": "cat"}, {"prompt": "dog"}], "task=grpo", "objective.rewards=[table]", command=CHECK
    )
    assert "table compares with a reference, and rows.jsonl line" in refusal(done)


@pytest.mark.slow
def test_a_prompt_must_leave_room_for_an_answer(invoke, show):
    (prompt,) = show([{"prompt": "cat"}], *GRPO)[0]
    rows = [{"prompt": "cat" + " cat" * (256 - len(prompt["input_ids"]) - spare)} for spare in (0, 1)]
    done = invoke(rows, *GRPO, "data.eval_fraction=0", command=CHECK)
    assert json.loads(done.stdout)["data"]["dropped"] == {"overlong": 1}


@pytest.mark.slow
def test_a_document_is_kept_whole_and_check_counts_its_blocks(invoke, show):
    rows, limit = [{"text": "cat " * 300, "label": 1}, {"text": "dog", "label": 2}], "data.max_length=32"
    documents = show(rows, "task=pretrain", limit)
    assert texts(documents) == [f"<s>{row['text']}</s>" for row in rows]
    found = json.loads(
        invoke(
            rows, "task=pretrain", limit, "data.eval_fraction=0", "train.batch_size=2", command=CHECK
        ).stdout
    )
    blocks = -(-(sum(len(document["input_ids"]) for (document,) in documents) - 1) // 31)
    assert (found["data"]["train_blocks"], found["plan"]["steps"][0]) == (blocks, 3 * -(-blocks // 2))
    assert (found["data"]["dropped"], found["lengths"]["longest"]) == ({}, 32)


def test_pretraining_refuses_chats(invoke):
    assert "such as {text: messages}" in refusal(invoke([{"messages": turns("cat", "yes")}], "task=pretrain"))


@pytest.mark.parametrize("seed", range(20))
def test_blocks_predict_every_token_but_the_first_exactly_once(seed):
    draw = np.random.default_rng(seed)
    length, stream = int(draw.integers(2, 9)), np.arange(draw.integers(2, 60), dtype=np.int32)
    pieces = np.split(stream, np.sort(draw.integers(len(stream), size=5)))
    blocks = [block.sequences[0] for block in blocks_of(pieces, length)]
    assert np.concatenate([block.ids[block.weights > 0] for block in blocks]).tolist() == stream[1:].tolist()
    assert len(blocks) == block_count(len(stream), length) and set(map(len, blocks[:-1])) <= {length}


@pytest.mark.parametrize(
    ("names", "guess"),
    [
        (("chosen", "prompt", "worse"), "{prompt: prompt, chosen: chosen, rejected: worse}"),
        (("good", "bad"), "{chosen: good, rejected: bad}"),
        (
            ("prompt", "question", "chosen", "rejected"),
            "{prompt: prompt, chosen: chosen, rejected: rejected}",
        ),
    ],
)
def test_unclear_pairs_get_a_sensible_guess(invoke, names, guess):
    assert guess in refusal(invoke([{name: name for name in names}], *DPO))


@pytest.mark.slow
def test_a_reference_beside_messages_is_found_and_held_out_metrics_need_one_too(invoke):
    rows = [{"messages": turns(word), "answer": "yes"} for word in ("cat", "dog")]
    assert invoke(rows, *GRPO, "eval.metrics=[exact_match]", command=CHECK).exit_code == 0
    rows[1]["answer"] = ""
    assert "line 2 has none" in refusal(invoke(rows, *GRPO, "eval.metrics=[exact_match]", command=CHECK))


@pytest.mark.slow
def test_init_writes_a_dpo_spec_for_pairs(tiny, tmp_path):
    rows = write_jsonl(tmp_path / "pairs.jsonl", [PAIRS["openai"]])
    path, notes = write_initial_spec(rows, tiny(), tmp_path / "job.yaml")
    spec = orc.load_spec(path)
    assert (spec.task, (found := orc.check(spec)).plan.lr, found.data.train_rows) == ("dpo", 5e-5, 1)
    assert any("task is dpo" in note for note in notes)
