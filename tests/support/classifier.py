"""A small classifier, whose labels begin with one another."""

from tests.support.finished import finished_run
from tests.support.tiny import WORDS

LABELS = ("no", "yes", "yes yes", "yes yes sun")


def labelled(numbers):
    """The label follows from the text's last word."""
    return [{"prompt": f"{n} {WORDS[n % 4]}", "completion": LABELS[n % 4]} for n in numbers]


# One has a label that training lacks, and two have another than their word's.
HELD_OUT = [
    *labelled(range(90, 99)),
    {"prompt": "87 red", "completion": "<b>cat</b>"},
    *({"prompt": f"{n} blue", "completion": "no"} for n in (88, 89)),
]


def classifier_run(model, folder, settings=None):
    own = {"task": "classify", "data.system": "sun", "lora.r": 8, "lora.alpha": 16, "train.clip": 1.0}
    own |= {
        "train.lr": 0.01,
        "train.max_steps": 100,
        "train.select": "last",
        "train.batch_size": 16,
        "lora.modules_to_save": ["lm_head"],
    }
    return finished_run(model, folder, own | (settings or {}), labelled(range(10, 82)), HELD_OUT, True)
