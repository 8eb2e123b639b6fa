import json

import pytest
from typer.testing import CliRunner

from orchestrator.cli import app
from tests.support import tiny as tiny_data


@pytest.fixture
def invoke(tiny, tmp_path):
    """Saves rows, bytes or text as a data file, and gives a spec for it to the command."""

    def invoke(content, *arguments, name="rows.jsonl", template=None, command=("preview", "--rows", "all")):
        path = tmp_path / name
        if isinstance(content, list):
            tiny_data.write_jsonl(path, content)
        elif content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        model = {"name": tiny()}
        if template:
            (tmp_path / "chat.jinja").write_text(template)
            model["chat_template"] = "chat.jinja"
        (tmp_path / "job.json").write_text(json.dumps({"model": model, "data": {"train": name}}))
        return CliRunner().invoke(app, [*command, str(tmp_path / "job.json"), *arguments])

    return invoke


@pytest.fixture
def show(invoke):
    """Each example's sequences."""

    def show(content, *arguments, **options):
        done = invoke(content, "--json", *arguments, **options)
        assert done.exit_code == 0, (done.stderr, done.exception)
        return [json.loads(line)["sequences"] for line in done.stdout.splitlines()]

    return show
