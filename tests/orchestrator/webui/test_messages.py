"""Messages on the page name its controls, and leave what users wrote alone."""

import pytest

from orchestrator.specs.keys import fields
from orchestrator.webui.messages import LABELS, TASK_LABELS, page_message
from workers.tasks import TASKS


def test_every_label_is_of_a_spec_key_and_every_task_has_one():
    assert LABELS.keys() <= fields(entries=True).keys()
    assert TASK_LABELS.keys() == TASKS.keys()


@pytest.mark.parametrize(
    "written",
    [
        'column "train.lr" is empty',
        'column "a \\" data.bad_rows: skip" is empty',
        "data.train.csv line 2 is empty",
        "my data.system rows.csv line 2 is empty",
        "first /srv/model.name/the train.lr runs.JSONL line 2",
        "cannot load team/model.name",
    ],
)
def test_what_users_wrote_stays_as_it_is(written):
    assert page_message(f"{written}. Set data.bad_rows: skip.") == f"{written}. Tick “Skip bad rows”."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Columns that the model does not see: id, train.lr.",) * 2,
        (
            "Set data.columns.system: train.lr. To leave it out, list it in data.ignore_columns.",
            "Set “System column” to train.lr. To leave it out, list it in “Columns to leave out”.",
        ),
        (
            "Set data.columns: {prompt: chat, completion: a, b}.",
            "Set “Prompt column” to chat and “Answer column” to a, b.",
        ),
        (
            "Set model.quantization: nf4 and data.max_length: 512.",
            "Tick “Load the model in 4 bits” and set “Length limit” to 512.",
        ),
    ],
)
def test_a_setting_becomes_its_control_and_keeps_its_value(text, expected):
    assert page_message(text) == expected


def test_a_key_that_the_page_lacks_is_said_to_be_lacking():
    assert page_message("Set compute.offload: true.").startswith(
        "Set compute.offload: true. The page has no control for compute.offload"
    )
    assert page_message("Call torch.compile.") == "Call torch.compile."
