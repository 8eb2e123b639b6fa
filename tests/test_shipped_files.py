import re
from pathlib import Path

import pytest

import orchestrator as orc
from orchestrator.specs.keys import fields

ROOT = Path(__file__).parents[1]
JOBS = sorted(path for path in ROOT.glob("configs/**/*.yaml") if path.stem != "tokenizer")


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.name)
def test_every_example_spec_is_valid(path):
    assert orc.load_spec(path).name == path.stem


def test_the_reference_has_exactly_the_keys_that_a_spec_accepts():
    reference = (ROOT / "docs/spec.md").read_text().partition("## Running again")[0]
    documented = set(re.findall(r"^\| `([a-z_.]+)` \|", reference, re.MULTILINE))
    leaves = {key for key in fields() if not any(other.startswith(f"{key}.") for other in fields())}
    assert documented == leaves | {"extends"}
