import json
import random
import re
import subprocess
import sys
import tracemalloc
from functools import cache
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, LlamaConfig
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.specs.yaml_file import yaml

SIZES = {"unigram": 400, "bpe": 400, "char": 400, "word": 120}
SPECIAL = ["<sep>", "<|end,of|>"]
AWKWARD = [
    *[
        " ",
        " ",
        "  ",
        "\t",
        "\n",
        "\r\n",
        "\0",
        "\xa0",
        "\u2028",
        "\ufeff",
        "\ufffd",
        "e\u0301",
        "ﬁ",
        "🦙",
        "語",
    ],
    *["▁", "\ufdd0", "\ufdd1", "\ufdd2", "\u2585", "<0x41>", "<0x0A>", "<0", "x", " .", " 's", "-", "--"],
    *["ka", "lo", "mi", " kalo", "a", "o"],
]


def lines(count=300):
    draw = random.Random(0)
    syllables = ["ka", "lo", "mi", "ne", "su", "ta", "ri", "po", "e", "da", "vu", "shi"]
    words = ["".join(draw.choices(syllables, k=draw.randint(1, 3))) for _ in range(400)]
    gaps = [" "] * 20 + [".\n", ", ", "    ", "\t", " -- ", " ---- ", " <0 "]
    return ["".join(draw.choice(words) + draw.choice(gaps) for _ in range(12)) for _ in range(count)]


def awkward_texts(parts=AWKWARD):
    draw = random.Random(1)
    lengths = [*(draw.randrange(20) for _ in range(400)), 20_000]
    return [*lines(20), *("".join(draw.choices(parts, k=length)) for length in lengths)]


def write(path, rows):
    path.write_text("".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in rows))
    return path


def invoke(*arguments):
    return CliRunner().invoke(app, ["tokenizer", *map(str, arguments)])


def made(*arguments):
    done = invoke(*arguments, "--json")
    assert done.exit_code == 0, (done.stderr, done.exception)
    return json.loads(done.stdout)


def model_of(result):
    return SentencePieceProcessor(model_file=f"{result['path']}/tokenizer.model")


def pieces_of(result):
    model = model_of(result)
    return [model.id_to_piece(id_) for id_ in range(len(model))]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "rows.jsonl", lines())


@pytest.fixture(scope="module")
def of_type(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    data = write(folder / "rows.jsonl", lines())
    special = [word for token in SPECIAL for word in ("--special-token", token)]

    @cache
    def of_type(kind):
        result = made(data, "-o", folder / kind, "--type", kind, "--vocab-size", SIZES[kind], *special)
        return result, model_of(result), AutoTokenizer.from_pretrained(result["path"])

    return of_type


@pytest.mark.parametrize("kind", SIZES)
def test_both_libraries_give_the_same_ids_and_text(of_type, kind):
    _, model, fast = of_type(kind)
    for text in awkward_texts(AWKWARD if kind == "word" else AWKWARD + SPECIAL):
        assert fast.encode(text) == (ids := model.encode(text)), repr(text)
        assert fast.decode(ids) == model.decode(ids), repr(text)


@pytest.mark.slow
def test_rounded_scores_make_both_libraries_break_ties_alike(of_type, monkeypatch):
    text = "\n".join(mark * run for mark in " -ea" for run in range(1, 40))
    _, model, fast = of_type("unigram")
    assert fast.encode(text) == model.encode(text)
    monkeypatch.setattr("orchestrator.tokenizer.sentencepiece_model._round_scores", lambda _: None)
    unrounded = made("rows.jsonl", "--vocab-size", SIZES["unigram"])
    assert AutoTokenizer.from_pretrained(unrounded["path"]).encode(text) != model_of(unrounded).encode(text)


@pytest.mark.parametrize("kind", SIZES)
def test_any_text_comes_back_from_unigram_and_bpe_only(of_type, kind):
    _, model, fast = of_type(kind)
    texts = awkward_texts([*AWKWARD, *SPECIAL, "<s>", "</s>", "<unk>", "<pad>"])
    for tokenizer in (model, fast):
        returned = [tokenizer.decode(tokenizer.encode(text)) for text in texts]
        assert (returned == texts) == (kind in ("unigram", "bpe"))


@pytest.mark.parametrize("kind", SIZES)
def test_special_tokens_have_real_ids_and_are_never_added(of_type, kind):
    result, model, fast = of_type(kind)
    assert [model.pad_id(), model.bos_id(), model.eos_id(), model.unk_id()] == [0, 1, 2, 3]
    assert [fast.pad_token_id, fast.bos_token_id, fast.eos_token_id, fast.unk_token_id] == [0, 1, 2, 3]
    assert [result["special_tokens"][token] for token in SPECIAL] == model.piece_to_id(SPECIAL) == [4, 5]
    assert fast.encode("<s><sep><|end,of|></s>") == [1, 4, 5, 2]
    assert fast.decode([1, 4, 5, 2], skip_special_tokens=True) == ""
    assert fast("") == {"input_ids": [], "attention_mask": []}
    assert len(fast) == len(model) == result["vocab_size"]


@pytest.mark.parametrize("kind", SIZES)
@pytest.mark.slow
def test_it_is_the_same_once_saved_beside_a_model(of_type, kind, tmp_path):
    *_, fast = of_type(kind)
    LlamaConfig().save_pretrained(tmp_path / "model")
    fast.save_pretrained(tmp_path / "model")
    again, texts = AutoTokenizer.from_pretrained(tmp_path / "model"), awkward_texts(AWKWARD + SPECIAL)[:100]
    assert (ids := again(texts).input_ids) == fast(texts).input_ids
    assert again.batch_decode(ids) == fast.batch_decode(ids)


def test_the_type_decides_the_pieces(of_type):
    pieces = {kind: pieces_of(of_type(kind)[0])[6:] for kind in SIZES}
    assert len(pieces["unigram"]) == len(pieces["bpe"]) == 394 and pieces["unigram"] != pieces["bpe"]
    assert {len(piece) for piece in pieces["char"]} == {1}
    assert {piece[0] for piece in pieces["word"]} == {"▁"}
    assert "upper limit" in of_type("char")[0]["notes"][-1]


def test_words_keep_their_line_ends_and_no_other_whitespace(of_type):
    result, _, fast = of_type("word")
    one, two = [piece[1:] for piece in pieces_of(result) if piece[1:].isalpha()][:2]
    assert fast.decode(fast.encode(f" {one}\t {two}\r\n\n{one} {one}qq zz")) == f"{one} {two}\n\n{one} <unk>"
    assert 0 < result["unknown_share"] < 1


def test_the_vocab_file_has_a_line_for_each_id(of_type):
    result, model, _ = of_type("bpe")
    table = [
        line.split("\t") for line in Path(result["path"], "tokenizer.vocab").read_text("utf-8").splitlines()
    ]
    assert [float(score) for _, score in table] == [model.get_score(id_) for id_ in range(400)]
    assert table[model.piece_to_id(".\n")][0] == r".\n"


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
@pytest.mark.slow
def test_whitespace_is_cheap_even_if_the_data_has_none(kind, tmp_path):
    write(tmp_path / "dense.jsonl", ["".join(line.split()) for line in lines(50)])
    model = model_of(made("dense.jsonl", "--type", kind, "--vocab-size", 300))
    assert model.decode(ids := model.encode(" \t\n")) == " \t\n" and len(ids) == 3


@pytest.mark.parametrize("gap", [" ", ""])
@pytest.mark.slow
def test_a_very_long_line_is_learned_to_its_end(gap, tmp_path):
    line = gap.join(" ".join(lines(1300)).split()) + "\u2585" + f"{gap}жук" * 300
    (tmp_path / "long.txt").write_text(line, encoding="utf-8")
    result = made("long.txt", "--type", "bpe", "--vocab-size", 400)
    assert result["rows"] == 1 and result["characters"] == len(line) > 65_536
    assert any("жук" in piece for piece in pieces_of(result))


@pytest.mark.slow
def test_the_same_input_gives_the_same_files(tmp_path):
    for name in "ab":
        made("rows.jsonl", "-o", name, "--vocab-size", 350, "--max-rows", 200, "--seed", 7)
    first, second = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in "ab")
    assert first == second
    assert set(first) == {"tokenizer.model", "tokenizer.vocab", "tokenizer.json", "tokenizer_config.json"}


@pytest.mark.slow
def test_max_rows_samples_the_whole_file_by_seed(tmp_path):
    write(tmp_path / "marks.jsonl", [chr(0x4E00 + row) for row in range(1000)])
    samples = []
    for seed in (0, 1):
        result = made("marks.jsonl", "-o", seed, "--type", "char", "--max-rows", 40, "--seed", seed)
        samples.append({ord(piece) - 0x4E00 for piece in pieces_of(result) if piece[0] >= "\u4e00"})
        assert (result["rows"], result["unused"], len(samples[-1])) == (40, 960, 40)
        assert min(samples[-1]) < 250 and max(samples[-1]) > 750
    assert samples[0] != samples[1]


@pytest.mark.slow
def test_a_sample_does_not_hold_the_file_in_memory(of_type, tmp_path):
    of_type("char")  # so that imports are not counted
    size = write(tmp_path / "large.jsonl", ["kalo mi " * 2500] * 1500).stat().st_size
    tracemalloc.start()
    try:
        made("large.jsonl", "--type", "char", "--max-rows", 5)
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("kind", "size"), [("bpe", 300), ("char", 300)])
@pytest.mark.slow
def test_coverage_decides_whether_rare_characters_get_a_token(kind, size, tmp_path):
    write(tmp_path / "rare.jsonl", [*lines(), "ж"])
    for coverage in (1, 0.99):
        options = "--type", kind, "--vocab-size", size, "--character-coverage", coverage
        assert ("ж" in pieces_of(made("rare.jsonl", "-o", coverage, *options))) == (coverage == 1)


@pytest.mark.parametrize(
    ("row", "options", "letters"),
    [
        ({"text": "a", "label": "b"}, [], "a"),
        ({"text": "a", "label": "b"}, ["--column", "label"], "b"),
        ({"question": "a", "answer": "b", "id": "c"}, [], "ab"),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "c"}]}, [], "ac"),
    ],
)
@pytest.mark.slow
def test_rows_of_each_shape_give_their_text(row, options, letters, tmp_path):
    write(tmp_path / "shaped.jsonl", [row])
    pieces = pieces_of(made("shaped.jsonl", "--type", "char", *options))
    assert {piece for piece in pieces if piece.isalpha()} == set(letters)


@pytest.mark.slow
def test_several_files_are_read_and_empty_rows_counted(tmp_path):
    write(tmp_path / "a.jsonl", ["a", "", " "])
    (tmp_path / "b.csv").write_text("text,label\nb,c\n")
    result = made("a.jsonl", "b.csv", "--type", "char")
    assert (result["rows"], result["characters"], result["dropped"]) == (2, 2, {"empty": 2})
    assert result["notes"] == ["Columns that are not read: label."]


@pytest.mark.slow
def test_a_spec_has_paths_of_its_own_and_flags_win(tmp_path):
    (folder := tmp_path / "specs [1]").mkdir()
    write(folder / "own.jsonl", lines(100))
    (folder / "t.yaml").write_text(
        "data: '*.jsonl'\noutput: out\ntype: bpe\nvocab_size: 300\nmax_rows: 90\nspecial_tokens: [<sep>]\n"
    )
    result = made(folder / "t.yaml")
    assert (result["path"], result["type"], result["vocab_size"]) == (str(folder / "out"), "bpe", 300)
    assert (result["rows"], result["unused"], result["special_tokens"]["<sep>"]) == (90, 10, 4)
    result = made(folder / "t.yaml", "-o", "out", "--vocab-size", 310)
    assert (result["path"], result["type"], result["vocab_size"]) == (str(tmp_path / "out"), "bpe", 310)


@pytest.mark.slow
def test_it_prints_lines_for_a_spec_and_no_log(capfd):
    done = invoke("rows.jsonl", "-o", "my: tokens", "--vocab-size", 350)
    assert done.stderr == "" and capfd.readouterr() == ("", "")
    assert "300 rows" in done.stdout and "350 tokens" in done.stdout
    spec = yaml().load(done.stdout.rpartition("\n\n")[2])
    assert (spec["task"], spec["model"]["tokenizer"]) == ("pretrain", "./my: tokens")


def test_the_sdk_takes_paths_and_returns_the_summary(tmp_path):
    result = orc.train_tokenizer(tmp_path / "rows.jsonl", type="char", special_tokens=("<sep>", "</s>"))
    assert isinstance(result, orc.TrainedTokenizer) and result.path == str(tmp_path / "tokenizer")
    assert list(result.special_tokens) == ["<pad>", "<s>", "</s>", "<unk>", "<sep>"]
    assert "tokenizer: ./tokenizer\n" in repr(result)
    with pytest.raises(orc.InputError, match="Give a list of texts"):
        orc.train_tokenizer("rows.jsonl", special_tokens="<sep>")


@pytest.mark.parametrize(("size", "bound"), [(5000, "--vocab-size (\\d+) or less"), (2, "need (\\d+)")])
@pytest.mark.slow
def test_a_size_that_cannot_be_is_refused_with_one_that_can(size, bound):
    done = invoke("rows.jsonl", "--type", "bpe", "--vocab-size", size)
    assert done.exit_code == 2 and done.stderr.count("\n") == 1
    possible = int(re.search(bound, done.stderr)[1])
    assert made("rows.jsonl", "--type", "bpe", "--vocab-size", possible)["vocab_size"] == possible


@pytest.mark.parametrize(
    ("arguments", "content", "words"),
    [
        (["row.jsonl"], None, "does not exist. Did you mean rows.jsonl?"),
        (
            ["rows.jsonl", "--type", "wordpiece"],
            None,
            'type is "wordpiece". Give unigram, bpe, char or word.',
        ),
        (["rows.jsonl", "--character-coverage", "0.5"], None, "from 0.98 to 1"),
        (["rows.jsonl", "--max-rows", "0"], None, "max_rows is 0"),
        (["rows.jsonl", "--seed", "1"], None, "without max_rows"),
        (["rows.jsonl", "--type", "char", "--vocab-size", "4"], None, "special tokens alone need 4"),
        (["rows.jsonl", "--special-token", "a b"], None, "whitespace"),
        (["rows.jsonl", "--special-token", "<0x41>"], None, "how a byte is spelt"),
        (["rows.jsonl", "--column", "txt"], None, 'column is "txt", but the columns are "text"'),
        (["rows.jsonl", "-o", "s3://bucket/t"], None, "a URL"),
        (["rows.jsonl", "-o", "rows.jsonl/t"], None, "cannot be written"),
        (["x.jsonl"], '{"a": "b", "c": "d"}', "Name it with --column"),
        (["x.jsonl"], '{"text": "a"}\n{"text": \n{"text": "b"}\n', "x.jsonl line 2"),
        (["x.jsonl"], '{"text": ""}', "no row has text"),
        (["x.yaml"], "data: rows.jsonl\nvocab_sise: 9", "line 2: vocab_sise is not a key"),
        (["x.yaml"], "data: rows.jsonl\nvocab: 9", "Did you mean vocab_size?"),
        (["x.yaml"], "data: rows.jsonl\n\nvocab_size: many", 'line 3: vocab_size is "many"'),
        (["x.yaml"], "type: bpe", "data is required"),
        (["x.yaml"], "", "needs at least data"),
        (["x.yaml", "rows.jsonl"], "type: bpe", "stands alone"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, content, words, tmp_path):
    if content is not None:
        (tmp_path / arguments[0]).write_text(content)
    before = set(tmp_path.iterdir())
    done = invoke(*arguments)
    assert done.exit_code == 2 and words in done.stderr and done.stderr.count("\n") == 1, done.stderr
    assert set(tmp_path.iterdir()) == before


@pytest.mark.slow
def test_only_a_new_or_empty_folder_is_written(tmp_path):
    (tmp_path / "tokenizer").mkdir()
    first = made("rows.jsonl", "--type", "char")
    done = invoke("rows.jsonl", "--type", "bpe", "--vocab-size", 300)
    assert done.exit_code == 2 and "exists already" in done.stderr
    assert len(model_of(first)) == first["vocab_size"]


@pytest.mark.slow
def test_nothing_is_written_if_the_libraries_disagree(monkeypatch, tmp_path):
    monkeypatch.setattr("orchestrator.tokenizer.hf_tokenizer._merges", lambda _: [])
    done = invoke("rows.jsonl", "--type", "bpe", "--vocab-size", 300)
    assert done.exit_code == 1 and "different ids" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    done = invoke("rows.jsonl")
    assert done.exit_code == 2 and "Run: pip install 'lora-orchestrator[sentencepiece]'" in done.stderr


@pytest.mark.slow
def test_the_command_line_starts_without_either_library():
    code = "import sys, orchestrator.cli; print({'sentencepiece', 'tokenizers', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_corpus_that_is_not_unicode_needs_its_encoding(tmp_path):
    (corpus := tmp_path / "old.txt").write_bytes("żółw i źrebię\n".encode("cp1250"))
    with pytest.raises(orc.InputError, match=r"line 1 is not valid UTF-8.* set --encoding"):
        orc.train_tokenizer(corpus, output=tmp_path / "out", type="char")
    orc.train_tokenizer(corpus, output=tmp_path / "out", type="char", encoding="cp1250")
    assert "ź" in (tmp_path / "out/tokenizer.vocab").read_text("utf-8")
