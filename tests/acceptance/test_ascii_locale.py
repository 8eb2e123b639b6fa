"""Commands take and print any text in a locale that has only ASCII."""

import io
import os
import subprocess
import sys

import pytest

from orchestrator.cli.utf8 import use_utf8

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def command(folder, environment, *arguments):
    line = [sys.executable, "-m", "orchestrator", *arguments]
    return subprocess.run(line, cwd=folder, env=os.environ | environment, capture_output=True, check=False)


@pytest.mark.slow
def test_file_names_arguments_and_output_need_not_be_ascii(tiny, tmp_path):
    (tmp_path / "złe.csv").write_text("prompt,completion\nq,żółw\n", encoding="utf-8")
    (tmp_path / "job.yaml").write_text(
        f"model: {{name: {tiny()}}}\ndata: {{train: złe.csv}}", encoding="utf-8"
    )
    done = command(tmp_path, ASCII, "preview", "job.yaml", "data.system=Mów")
    assert done.returncode == 0, done.stderr
    assert "Mów" in done.stdout.decode() and "⟦żółw" in done.stdout.decode()


def test_what_a_terminal_cannot_show_is_escaped(monkeypatch):

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "latin-1"))
    monkeypatch.setenv("PYTHONUTF8", "1")  # so that the tests never start again
    use_utf8()
    print("⟦é", end="", flush=True)
    assert printed.getvalue() == b"\\u27e6\xe9"
