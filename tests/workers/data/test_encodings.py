"""Text is Unicode, or is in the encoding that the user names. Nothing is guessed."""

import gzip
import json

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from tests.support.previews import answers, refusal
from tests.support.saving import delimited, json_lines, rows_of
from workers.data.readers import ReaderOptions, read

TEXTS = {
    "cp1250": "Źle się czuję",
    "cp1252": "„Gruß“ für 5 €",
    "cp1251": "дякую",
    "shift_jis": "表示できません",
    "gbk": "我的卡丢了",
    "mac-roman": "déjà vu",
}
SAVERS = {
    "a.csv": delimited,
    "a.jsonl.gz": lambda rows, encoding: gzip.compress(json_lines(rows, "\r", encoding)),
    "a.json": lambda rows, encoding: json.dumps(rows, indent=0, ensure_ascii=False).encode(encoding),
}


def rows_with(text):
    return [{"prompt": "q", "completion": answer} for answer in ("plain", text)]


@pytest.mark.parametrize(("name", "line"), [("a.csv", 3), ("a.jsonl.gz", 2), ("a.json", 8)])
@pytest.mark.parametrize("encoding", TEXTS)
def test_a_legacy_file_is_refused_at_its_line_until_its_encoding_is_given(tmp_path, encoding, name, line):
    (tmp_path / name).write_bytes(SAVERS[name](rows := rows_with(TEXTS[encoding]), encoding=encoding))
    with pytest.raises(orc.InputError, match=f"{name} line {line} is not valid UTF-8.* set data.encoding"):
        rows_of(tmp_path / name)
    assert rows_of(tmp_path / name, encoding=encoding) == rows


def test_skipping_bad_rows_does_not_skip_the_accented_rows_of_a_legacy_file(invoke, show):
    content = delimited(rows_with("Źle"), encoding="cp1250")
    assert "line 3 is not valid UTF-8" in refusal(invoke(content, "data.bad_rows=skip", name="a.csv"))
    assert answers(show(content, "data.encoding=windows-1250", name="a.csv")) == ["plain", "Źle"]


def test_init_takes_the_encoding_and_writes_it_into_the_spec(tiny, tmp_path):
    (tmp_path / "a.csv").write_bytes(delimited(rows_with("Źle"), encoding="cp1250"))
    command = ["init", str(tmp_path / "a.csv"), "--model", tiny(), "-o", str(tmp_path / "a.yaml")]
    assert "set --encoding" in refusal(CliRunner().invoke(app, command))
    assert CliRunner().invoke(app, [*command, "--encoding", "cp1250"]).exit_code == 0
    assert orc.load_spec(tmp_path / "a.yaml").data.encoding == "cp1250"


@pytest.mark.parametrize("unicode", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_unicode_file_beside_a_legacy_one_is_not_garbled(tmp_path, monkeypatch, unicode):
    monkeypatch.setattr("workers.data.readers.text._READ_BYTES", 2**10)  # so the accent is in a later read
    rows = rows_with("." * 2**11) + rows_with("Źle")
    for encoding in ("cp1250", unicode):
        (tmp_path / f"{encoding}.csv").write_bytes(delimited(rows, encoding=encoding))
    assert rows_of(tmp_path, encoding="cp1250") == rows * 2


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("é à\n".encode() + b"caf\xe9\n", "cp1252", "line 2 is not valid UTF-8. Other lines are"),
        (b"caf\xe9\n\x81\n", "cp1252", "line 2 is not valid cp1252. .* correct data.encoding"),
        (b"\xef\xbb\xbfa\r\nb\r\ncaf\xe9\r\n", "cp1252", "line 3 is not valid UTF-8"),
        ("one\ntwo\n".encode("utf-16-le"), None, "line 1 .* set data.encoding to utf-16-le"),
        ("я\nты\n".encode("utf-16-le"), None, "line 1 .* set data.encoding to utf-16-le"),
        ("один\nты\n".encode("utf-16-be"), None, "set data.encoding to utf-16-le or utf-16-be"),
        (b"one\ntwo\n", "utf-16", "correct data.encoding"),
    ],
    ids=["mixed", "another", "marked", "unmarked", "unmarked Cyrillic", "big-endian", "not UTF-16"],
)
def test_a_file_that_its_encoding_does_not_fit_is_refused(tmp_path, content, encoding, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(orc.InputError, match=message):
        list(read(str(tmp_path / "a.txt"), ReaderOptions(encoding=encoding)))


@pytest.mark.parametrize(("encoding", "line"), [("cp1250", 3), ("utf-16-le", 1)])
def test_a_spec_that_is_not_unicode_is_refused_at_its_line(tmp_path, encoding, line):
    text = "model: {name: org/model}\r\ndata:\r\n  system: Mów krótko\r\n  train: a.csv\r\n"
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    with pytest.raises(orc.InputError, match=f"job.yaml line {line} is not valid UTF-8. Save it as UTF-8"):
        orc.load_spec(tmp_path / "job.yaml")


def test_a_template_that_is_not_unicode_is_refused(invoke, tmp_path):
    (tmp_path / "old.jinja").write_bytes("{{ messages }}\nOdpowiedź:".encode("cp1250"))
    done = invoke(rows_with("a"), f"model.chat_template={tmp_path}/old.jinja")
    assert "old.jinja line 2 is not valid UTF-8" in refusal(done)
