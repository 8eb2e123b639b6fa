"""A failed download is named for what it is."""

import pytest

import orchestrator as orc
from tests.support.saving import rows_of

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"
PAGE = '\n\n<!DOCTYPE html>\n<html lang="en"><title>Sign in</title></html>\n'


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.csv", "a.txt", "a.parquet", "a.xlsx"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER.encode(), "is a Git LFS pointer. .* git lfs pull"),
        (PAGE.encode(), "is an HTML page. Download the file itself"),
        ("<HTML>\r\n<body>502</body></HTML>".encode("utf-16"), "is an HTML page"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "is a server's error"),
    ],
    ids=["pointer", "page", "page in UTF-16", "S3"],
)
def test_a_failed_download_is_refused_as_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(orc.InputError, match=f"{name} {message}"):
        rows_of(tmp_path / name)


def test_rows_may_hold_such_text(tmp_path):
    (tmp_path / "a.csv").write_text(f'text\n"{POINTER}"\n<html></html>\n')
    assert rows_of(tmp_path / "a.csv") == [{"text": POINTER}, {"text": "<html></html>"}]


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"BZh91AY&SY", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd"])
@pytest.mark.parametrize("rest", [b"", b"damaged" * 9], ids=["cut short", "damaged"])
def test_a_broken_compressed_file_is_refused(tmp_path, start, rest):
    (tmp_path / "a.csv").write_bytes(start + rest)
    with pytest.raises(orc.InputError, match="cannot be read"):
        rows_of(tmp_path / "a.csv")
