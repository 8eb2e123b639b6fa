"""About the share asked for is held out, and no prompt that is trained on."""

import io
import json
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import orchestrator as orc
from orchestrator.dataprep.prompts import Prompts
from orchestrator.dataprep.split import hold_out
from orchestrator.reporting.console import print_run
from orchestrator.run_folder.folder import read_result
from orchestrator.run_folder.trained_rows import TRAINED_ROWS, copy_trained_rows, keep_trained_rows
from orchestrator.text import console
from tests.support.preparing import numbered
from tests.support.tiny import write_jsonl
from workers.sections import Data
from workers.storage import hashed


def chat(number, *asked):
    turns = ([{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}] for text in asked)
    return {"messages": [message for turn in turns for message in turn], "number": number}


def held_out_of(chats, seed=0, fraction=0.2):
    """Splits chats that are given as their user messages, and returns those held out."""
    hashes = np.array([hashed(message) for messages in chats for message in messages])
    prompts = Prompts(hashes, np.array(list(map(len, chats))))
    openings, everything = (
        np.array([hashed(seed, messages[0]) for messages in chats]),
        np.full(len(chats), True),
    )
    mask = hold_out(
        Data(train="a", seed=seed, eval_fraction=fraction), prompts, openings, everything, ~everything
    )
    return [messages for messages, is_held_out in zip(chats, mask, strict=True) if is_held_out]


def weights_of(run, tiny):
    """Gives a run an adapter's folder, with as much as a spec needs of one."""
    (folder := Path(run.folder.path, "adapter")).mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": tiny()}))
    copy_trained_rows(run.folder, folder)
    return folder


def as_first_release(run):
    """Leaves what a run stored that kept no record of its rows."""
    for file in Path(run.folder.path).rglob(TRAINED_ROWS):
        file.unlink()
    shards = run.data.train.folder.parent
    manifest = shards.read_json("manifest.json", 1)
    shards.write_json("manifest.json", {key: manifest[key] for key in manifest.keys() - {"split", "notes"}})
    shards.remove("trained.parquet")


def test_a_greeting_is_not_the_prompt(begin, spec_of):
    rows = [chat(number, "Morning" if number < 57 else "Hey!", f"{number}?") for number in range(60)]
    run = begin(spec_of(rows, **{"data.eval_fraction": 0.2}))
    assert len(run.held_out) == 12 and sorted(run.train + run.held_out) == list(range(60))
    assert run.data.summary.overlap is None
    assert orc.check(run.spec).data.eval_rows == len(run.held_out)


@pytest.mark.parametrize(
    "opening",
    [
        lambda n: ["Ahoy"],
        lambda n: ["2 + 2?", "3 + 3?", "4 + 4?"],
        lambda n: [f"Ahoy {n % 3}", "I need help"],
    ],
    ids=["one greeting", "few-shot examples", "three greetings and a stock phrase"],
)
@pytest.mark.parametrize("count", [10, 300])
def test_stock_openings_of_any_length_leave_the_share_as_asked(opening, count):
    chats = [(*opening(number), f"{number}?", "Thanks") for number in range(count)]
    assert {len(held_out_of(chats, seed)) for seed in range(3)} == {count // 5}


@pytest.mark.parametrize("seed", range(5))
def test_no_held_out_chat_has_a_question_that_is_trained(seed):
    """Each question comes alone, after two greetings, and with two follow-ups, each cut at every turn."""
    openings, endings = [(), ("Ahoy",), ("Morning",)], [(), ("Why?",), ("Why?", "Sure?"), ("How?",)]
    chats = [(*first, f"{n}?", *last) for n in range(40) for first in openings for last in endings]
    held_out = held_out_of([*chats, ("Ahoy",), ("Morning",)], seed)
    questions = {message for messages in held_out for message in messages if message[0].isdigit()}
    assert len(questions) == 8 and sorted(held_out) == sorted(row for row in chats if questions & set(row))


def test_a_long_chat_that_is_there_for_each_of_its_turns_stays_on_one_side():
    chats = [tuple(f"{n}.{turn}" for turn in range(turns)) for n in range(5) for turns in range(1, 61)]
    held_out = held_out_of(chats)
    assert len(held_out) == 60 and len({messages[0] for messages in held_out}) == 1


@pytest.mark.parametrize("seed", range(6))
def test_a_prompt_that_most_rows_have_is_not_held_out_whole(seed):
    chats = [("A poem, please",)] * 170 + [(f"{number}?",) for number in range(30)]
    assert len(held_out_of(chats, seed, 0.1)) == 20


@pytest.mark.parametrize("seed", range(20))
def test_the_fraction_that_a_split_came_to_gives_that_split_again(seed):
    draw = random.Random(seed)
    chats = [(f"{n}?",) for n in range(draw.randint(2, 12)) for _ in range(draw.choice([1, 2, 5, 30]))]
    held_out = held_out_of(chats, seed, draw.choice(["auto", 0.05, 0.3, 0.9]))
    assert 0 < len(held_out) < len(chats)
    assert held_out_of(chats, seed, len(held_out) / len(chats)) == held_out


def test_a_run_reports_the_rows_of_its_eval_file_that_it_trains_on(begin, spec_of, tmp_path):
    rows = [chat(number, "Ahoy" if number else "Hi there!", f"{number}?") for number in range(20)]
    new = [chat(30, "Ahoy", "30?"), chat(31, "Hi there!", "31?")]
    apart = begin(spec_of(rows, **{"data.eval": write_jsonl(tmp_path / "new.jsonl", new)}))
    assert apart.data.summary.overlap is None and "Overlap" not in apart.output

    both = write_jsonl(tmp_path / "both.jsonl", [*new, rows[6], chat(32, "9?")])
    for name in ("prepares", "finds-the-shards"):
        run = begin(spec_of(rows, name, **{"data.eval": both}))
        assert f"2 held-out rows, first {both} line 3, at {tmp_path}/prepares.jsonl line 7." in run.output
    print_run(console(shown := io.StringIO()), read_result(run.folder))
    assert "2 of the 4 held-out rows overlap" in shown.getvalue()


def test_no_row_that_a_chain_of_runs_trained_on_is_held_out(begin, spec_of, tiny, tmp_path):
    first = begin(spec_of(numbered(range(30)), "first", **{"data.eval_fraction": 0.1}))
    start = {"model.adapter": str(weights_of(first, tiny)), "data.eval_fraction": 0.2, "data.seed": 1}
    second = begin(spec_of(numbered(range(30, 50)), "second", **start))
    shutil.copytree(weights_of(second, tiny), tmp_path / "copied")
    shutil.rmtree(tmp_path / "runs")

    rows, trained = numbered(range(70)), set(first.train + second.train)
    settings = {"data.eval_fraction": 0.3, "data.seed": 2, "data.system": "sun"}
    assert trained & set(begin(spec_of(rows, "afresh", **settings)).held_out)
    third = begin(spec_of(rows, "third", **settings, **{"model.adapter": str(tmp_path / "copied")}))
    assert len(third.held_out) == 21 and not trained & set(third.held_out)
    assert f"trained on the prompts of {len(trained)} rows" in third.output


def test_continuing_holds_out_what_is_left_and_is_refused_if_nothing_is(begin, spec_of, tiny, tmp_path):
    first = begin(spec_of(rows := numbered(range(20)), "first", **{"data.eval_fraction": 0.1}))
    start = {"model.adapter": str(weights_of(first, tiny)), "data.eval_fraction": 0.5}
    assert sorted(begin(spec_of(rows, "same", **start)).held_out) == sorted(first.held_out)

    reworded = [row | {"completion": "no"} for row in numbered(first.train)]
    with pytest.raises(orc.InputError, match="the starting model was trained on all its prompts"):
        begin(spec_of(reworded, "old", **start))
    start["data.eval"] = write_jsonl(tmp_path / "eval.jsonl", reworded[:3])
    run = begin(spec_of(numbered(range(20, 25)), "new", **start))
    assert run.data.summary.overlap == 3 and "in the starting model's rows" in run.output


@pytest.mark.parametrize("task", ["sft", "pretrain"])
def test_the_rows_of_a_run_with_no_record_are_known_from_its_shards(begin, spec_of, tiny, tmp_path, task):
    rows = numbered(range(30)) if task == "sft" else [{"text": f"{number} cat dog"} for number in range(30)]
    settings = {"task": task, "data.max_length": 16}
    first = begin(spec_of(rows, "first", **settings, **{"data.eval_fraction": 0.1}))
    settings |= {"model.adapter": str(weights_of(first, tiny)), "data.eval_fraction": 0.5}
    as_first_release(first)
    assert begin(spec_of(rows, "second", **settings)).data.summary.eval_rows == 3

    keep_trained_rows(first.folder)
    shutil.rmtree(tmp_path / "runs/.shards")
    assert begin(spec_of(rows, "third", **settings)).data.summary.eval_rows == 3
    first.folder.remove(TRAINED_ROWS)
    unknown = begin(spec_of(rows, "fourth", **settings))
    assert unknown.data.summary.eval_rows == 15 and "no record of its training rows" in unknown.output


def test_the_rows_of_a_released_run_are_not_held_out_when_it_is_continued(spec_of, tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "stored/format-1.tar.gz") as archive:
        archive.extractall(old := tmp_path / "old", filter="data")
    rows = [*map(json.loads, (old / "train.jsonl").read_text().splitlines()), *numbered([900, 901])]
    settings = {"model.name": str(old / "model"), "data.eval_fraction": 0.5}
    assert orc.check(spec_of(rows, **settings)).data.eval_rows > 2
    assert (
        orc.check(spec_of(rows, **settings, **{"model.adapter": str(old / "runs/finished")})).data.eval_rows
        == 2
    )


def test_a_run_whose_shards_are_gone_gets_the_same_split_or_is_refused(begin, spec_of, tmp_path, monkeypatch):
    run = begin(spec_of([chat(number, "Ahoy", f"{number}?") for number in range(20)]))
    shutil.rmtree(tmp_path / "runs/.shards")
    assert begin(run.spec).held_out == run.held_out

    shutil.rmtree(tmp_path / "runs/.shards")
    monkeypatch.setattr("orchestrator.dataprep.split.hashed", lambda seed: seed)  # as a later release might
    with pytest.raises(orc.InputError, match=r"began with 15 \+ 5 rows, but its files now give others"):
        begin(run.spec)


def test_a_run_that_was_split_by_first_messages_is_split_so_again(begin, spec_of, tmp_path, monkeypatch):
    rows = [chat(number, "Morning" if number < 12 else "Ahoy", f"{number}?") for number in range(20)]
    with monkeypatch.context() as earlier:
        earlier.setattr(
            "orchestrator.dataprep.row_counts.hold_out", lambda _, __, first, *___: first == min(first)
        )
        as_first_release(run := begin(spec_of(rows)))
    assert len(run.held_out) in (8, 12)
    for _ in range(2):  # without a record, and with the one that this gives it
        shutil.rmtree(tmp_path / "runs/.shards")
        assert begin(run.spec).held_out == run.held_out
