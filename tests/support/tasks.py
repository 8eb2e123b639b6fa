"""A job of each objective, with rows and a reward that give a tiny random model something to learn."""

import pytest

from tests.support import local, tiny


def _rows(rows):
    """Every other completion is a table's row, and each has a rejected completion of another length."""
    return [
        row
        | {"completion": f"| {row['completion']} | {index}7 |\n|---|" if index % 2 else row["completion"]}
        | {"rejected": " ".join(tiny.WORDS[: 1 + index * 3 % 11]) + "?", "letter": "eo"[index % 2]}
        for index, row in enumerate(rows)
    ]


TRAIN_ROWS, EVAL_ROWS = _rows(local.TRAIN_ROWS), _rows(local.EVAL_ROWS)


def letters(completions, letter):
    return [text.count(wanted) + len(text) / 20 for text, wanted in zip(completions, letter, strict=True)]


REWARDS = [{"function": "tests.support.tasks:letters"}, {"pattern": "[0-9]", "weight": 0.5}]
SAMPLING = {"objective.rewards": REWARDS, "objective.generation": {"temperature": 0.8, "max_new_tokens": 7}}
SAMPLING |= {"eval.generation.max_new_tokens": 7}
WEIGHTED = {"objective.token_weights": {}, "objective.focal_gamma": 2.0, "objective.label_smoothing": 0.1}
SELF_CRITICAL = {"objective.self_critical": {"weight": 0.4}} | SAMPLING
GRPO = {"task": "grpo", "objective.num_generations": 3} | SAMPLING
SIZES = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2, "num_attention_heads": 2}
PRETRAIN = {"task": "pretrain", "data.max_length": 24}

SETTINGS = {
    "weighted": WEIGHTED,
    "self-critical": SELF_CRITICAL,
    "hybrid": SELF_CRITICAL | WEIGHTED,
    "continued": PRETRAIN,
    "new": PRETRAIN | {"lora": None, "objective.label_smoothing": 0.1},
    "dpo": {"task": "dpo", "objective.beta": 0.3},
    "dpo in full": {"task": "dpo", "lora": None, "train.lr": 3e-4},
    "grpo": GRPO,
    "grpo with kl": GRPO | {"objective.beta": 0.5},
    "grpo in full": GRPO | {"objective.beta": 0.5, "lora": None},
}


def assert_same_training(first, second):
    """Compares every logged number. Margins and policy losses may be 0 but for rounding."""
    for found, expected in zip(local.without_times(first), local.without_times(second), strict=True):
        assert found.keys() == expected.keys()
        for name in found.keys() - ({"train_reward_accuracy"} if found["step"] == 1 else set()):
            is_difference = (
                "margin" in name
                or "kl" in name
                or (name in ("loss", "loss_policy") and "loss_policy" in found)
            )
            assert found[name] == pytest.approx(expected[name], rel=1e-5, abs=2e-5 if is_difference else 0), (
                name
            )


def make_job(name, model, folder, settings=None):
    settings = SETTINGS[name] | {"train.max_steps": 4} | (settings or {})
    if name == "new":
        settings["model"] = {"tokenizer": model, "init": {"architecture": "llama", "config": SIZES}}
    return local.make_job(model, folder, settings, TRAIN_ROWS, EVAL_ROWS)
