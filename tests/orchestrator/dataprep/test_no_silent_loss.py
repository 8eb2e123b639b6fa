"""Rows are not lost to a default, to a file that changes, or to the counting."""

import csv
import json
import os
import random
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.jobs.bundle import Bundle
from orchestrator.run_folder.folder import spec_text
from tests.support.preparing import each_in_process, numbered, numbers, prepare_spec
from tests.support.tiny import write_jsonl
from workers.data.shards import shard_name
from workers.errors import StoreError, as_passing_fault


@pytest.fixture
def roomy(tiny, tmp_path):
    """The settings for a model whose context is longer than the default limit."""
    config = json.loads(Path(tiny(), "config.json").read_text()) | {"max_position_embeddings": 3000}
    (folder := tmp_path / "roomy").mkdir()
    for file in Path(tiny()).iterdir():
        (folder / file.name).write_bytes(
            json.dumps(config).encode() if file.name == "config.json" else file.read_bytes()
        )
    return {"model.name": str(folder)}


def long_rows(count, length=2100):
    return numbered(
        range(100, 100 + count), prompt=lambda number: f"{number}".ljust(length + number % 5, "?")
    )


def test_many_rows_over_the_default_limit_are_refused_with_the_limit_that_keeps_them(begin, spec_of, roomy):
    rows = [*numbered(range(10)), *long_rows(5)]
    with pytest.raises(
        orc.InputError, match=r"^data.train: 5 of 15 rows are too long, first \S+ line 11"
    ) as refused:
        begin(spec := spec_of(rows, **roomy))
    assert orc.check(spec).error == str(refused.value)
    limit = int(str(refused.value).partition("Set data.max_length: ")[2].partition(" to keep them")[0])
    assert begin(spec_of(rows, **roomy, **{"data.max_length": limit})).data.summary.dropped == {}
    assert begin(spec_of(rows, **roomy, **{"data.max_length": limit - 1})).data.summary.dropped == {
        "overlong": 1
    }


@pytest.mark.parametrize(
    ("train", "held_out", "message"),
    [
        (long_rows(3), None, r"3 of 3 rows.*Set data.max_length: \d+ to keep them"),
        (long_rows(2) + long_rows(1, 3000), None, "to keep all but 1 that exceed the model's context"),
        (long_rows(2, 3000), None, r"Use a model with a context of 30\d\d tokens"),
        (numbered(range(60)), numbered([70]) + long_rows(2), "^data.eval: 2 of 3 rows"),
    ],
    ids=["all", "some beyond the context", "all beyond it", "of the eval file"],
)
def test_the_refusal_says_what_can_be_kept(begin, spec_of, roomy, tmp_path, train, held_out, message):
    settings = roomy | {"data.eval": held_out and write_jsonl(tmp_path / "eval.jsonl", held_out)}
    with pytest.raises(orc.InputError, match=message):
        begin(spec_of(train, **settings))


def test_a_few_overlong_rows_are_dropped_and_counted(begin, spec_of):
    assert begin(spec_of(numbered(range(38)) + long_rows(2, 300))).data.summary.dropped == {"overlong": 2}


@pytest.mark.parametrize("given", [{}, {"data.max_length": 2048}, {"data.overlong": "drop"}], ids=str)
def test_whether_a_limit_was_chosen_survives_each_copy_of_a_spec(begin, spec_of, tmp_path, given):
    spec = spec_of(numbered(range(6)) + long_rows(4, 300), **given)
    (tmp_path / "resolved.yaml").write_text(spec_text(spec.with_params({"train.lr": 0.1})))
    submitted = Bundle([spec])._specs[0]
    submitted["data"]["train"] = spec.data.train
    copies = [spec, tmp_path / "resolved.yaml", {"extends": str(tmp_path / "resolved.yaml")}, submitted]
    assert {orc.load_spec(copy).data.refuses_many_overlong for copy in copies} == {not given}
    assert not any(orc.load_spec(copy, {"data.max_length": 99}).data.refuses_many_overlong for copy in copies)
    if given:
        assert begin(spec).data.summary.dropped == {"overlong": 4}


@pytest.mark.parametrize("change", ["other rows", "half written", "deleted"])
def test_a_file_that_changes_after_its_fingerprint_leaves_nothing_in_the_cache(
    begin, spec_of, tmp_path, change
):
    spec, file = spec_of(rows := numbered(range(8))), tmp_path / "job.jsonl"
    changes = {
        "other rows": lambda: write_jsonl(file, numbered(range(50, 58))),
        "half written": lambda: file.write_text(file.read_text()[:100]),
        "deleted": file.unlink,
    }
    with pytest.raises(orc.InputError, match="changed while the run was starting"):
        begin(spec, meanwhile=changes[change])
    assert not list(tmp_path.glob("runs/.shards/**/*.*"))
    write_jsonl(file, rows)
    run = begin(spec)
    assert sorted(run.train + run.held_out) == list(range(8))


def test_a_file_that_is_changed_only_while_it_is_read_is_refused_too(begin, spec_of, tmp_path, monkeypatch):
    spec, file = spec_of(rows := numbered(range(8))), tmp_path / "job.jsonl"
    times = file.stat()

    def each_on_other_rows(_, *job):
        write_jsonl(file, rows[::-1])
        yield from each_in_process(*job)
        write_jsonl(file, rows)
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))

    monkeypatch.setattr("orchestrator.dataprep.pipeline._each_on_ray", each_on_other_rows)
    with pytest.raises(orc.InputError, match=r"job.jsonl changed while the run was starting"):
        begin(spec)


@pytest.mark.parametrize("seed", range(12))
def test_trained_held_out_unused_and_dropped_rows_add_up_to_the_files_rows(
    spec_of, tmp_path, monkeypatch, seed
):
    draw, bad, paths, total = random.Random(seed), {"empty": set(), "overlong": set()}, [], 0
    monkeypatch.setattr("orchestrator.dataprep.pipeline._BLOCK_BYTES", (draw.choice([300, 2000, 10**6]),) * 2)
    for index in range(draw.randint(2, 5)):
        rows = numbered(
            range(total, total := total + draw.randint(12, 30)), lambda _: str(draw.randrange(60))
        )
        for row in draw.sample(rows[1:], draw.randrange(5)):
            bad[reason := draw.choice(list(bad))].add(row["number"])
            row |= {"completion": " "} if reason == "empty" else {"prompt": "?" * 50}
        paths.append(path := tmp_path / f"{index}.{draw.choice(['jsonl', 'json', 'csv'])}")
        if path.suffix == ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            write_jsonl(path, rows) if path.suffix == ".jsonl" else path.write_text(
                json.dumps(rows, indent=1)
            )
    settings = {"bad_rows": "skip", "max_length": 32, "seed": seed, "shuffle": draw.random() < 0.7}
    settings |= {"max_rows": draw.choice([None, 20]), "max_eval_rows": draw.choice([None, 3])}
    settings |= draw.choice(
        [{"eval": paths[-1]}, {"eval_fraction": 0.3}, {"eval_fraction": 0, "max_eval_rows": None}, {}]
    )
    entries = [{"path": str(path)} for path in paths if path != settings.get("eval")]
    if len(entries) > 1 and draw.random() < 0.5:
        entries[0]["share"] = 0.4
    settings = {f"data.{key}": value for key, value in (settings | {"train": entries}).items()}

    data = prepare_spec(spec_of("", **settings))  # which also compares its counts with those of `check`
    summary, (train, held_out) = (
        data.summary,
        (set(map(int, numbers(part))) for part in (data.train, data.eval)),
    )
    assert (len(train), len(held_out)) == (summary.train_rows, summary.eval_rows) and not train & held_out
    assert not (train | held_out) & (bad["empty"] | bad["overlong"])
    left = sum(summary.unused.values()) + sum(summary.dropped.values())
    assert len(train) + len(held_out) + left == summary.rows_read == total
    if "data.max_rows" not in summary.unused:
        assert summary.dropped == {reason: len(rows) for reason, rows in bad.items() if rows}


def test_held_out_rows_that_metrics_cannot_score_are_counted(begin, spec_of, tmp_path):
    def chat(number, second):
        texts = [f"{number}", "yes", second, "no"]
        turns = [
            {"role": role, "content": text}
            for role, text in zip(["user", "assistant"] * 2, texts, strict=True)
        ]
        return {"messages": turns, "number": number}

    held_out = write_jsonl(tmp_path / "eval.jsonl", [chat(7, "cat"), chat(8, "?" * 80), chat(9, "?" * 80)])
    settings = {"data.eval": held_out, "data.max_length": 48, "data.overlong": "truncate"}
    run = begin(spec_of([chat(1, "?" * 80), chat(2, "dog")], **settings, **{"eval.metrics": ["exact_match"]}))
    assert run.data.summary.unscored == 2 and "Task metrics leave out 2 held-out rows" in run.output


def test_a_damaged_shard_is_named_and_made_again_once_it_is_deleted(begin, spec_of):
    first = begin(spec := spec_of(numbered(range(12))))
    shard = Path(first.data.train.folder.file(shard_name(0)))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(StoreError, match=f"{shard} is damaged") as raised:
        begin(spec)
    assert as_passing_fault(raised.value) is raised.value
    shard.unlink()
    assert begin(spec).train == first.train
