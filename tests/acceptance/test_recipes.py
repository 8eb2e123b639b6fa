"""Each recipe runs as the manual prints it, and its program prints what its comments say."""

import re
import shlex
import socket
from pathlib import Path

import pytest

from tests.support.processes import free_port

ROOT = Path(__file__).parents[2]
RECIPES = dict(part.split("\n", 1) for part in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:])


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_goes_from_a_file_to_an_endpoint(title, command, tmp_path, capsys):
    port = free_port()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", RECIPES[title].replace("8000", str(port)), re.DOTALL))
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    *steps, serve = (shlex.split(line)[1:] for line in blocks["sh"].splitlines())
    for arguments in steps:
        command(*arguments).finish()
    command(*serve).until(lambda: is_listening(port))
    exec(blocks["python"], {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"  # (.*)", blocks["python"]) != []
