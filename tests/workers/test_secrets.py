import pytest

import orchestrator as orc
from workers.errors import first_line
from workers.secrets import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at https://me:p@ss@host:80/a and more", "at https://me:***@host:80/a and more"),
        ("mysql://db/runs?user=me&password=abc&ssl=1", "mysql://db/runs?user=me&password=***&ssl=1"),
        ("git+https://abcd@host/a.git@v1", "git+https://***@host/a.git@v1"),
        ("https://host/a?v=1&X-Amz-Signature=abc", "https://host/a?v=1&X-Amz-Signature=***"),
        ("Bearer planted-hub-token.", "Bearer ***."),
        ("http://host:80/a@b and models:/a@champion", "http://host:80/a@b and models:/a@champion"),
    ],
)
def test_a_librarys_message_loses_its_secrets_and_nothing_else(monkeypatch, text, expected):
    monkeypatch.setenv("HF_TOKEN", "planted-hub-token")
    assert redact(text) == expected
    assert first_line(OSError(text)) == expected.rstrip(".")


@pytest.mark.parametrize("key", ["output", "data.train", "data.eval", "model.adapter", "model.name"])
def test_keys_in_a_uri_are_refused_and_not_repeated(key):
    spec = {"model": {"name": "org/model"}, "data": {"train": "a.csv"}}
    with pytest.raises(orc.InputError, match=key) as refused:
        orc.load_spec(spec, {key: "s3://me:plan/ted@bucket/a.csv"})
    assert "plan" not in str(refused.value)
