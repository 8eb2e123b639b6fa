"""Group relative policy optimization: rollouts sampled from prompts, scored by rewards."""

from typing import Annotated

from pydantic import Field

from workers.data.example import TokenSequence
from workers.data.formats.column_names import detect_pair, detect_prompt, detect_supervised, guess_supervised
from workers.data.formats.conversations import read_prompt
from workers.data.formats.dataset_type import PROMPT_ROLES, DatasetType
from workers.sections.base import NonNegative, Section
from workers.sections.evaluation import REWARD, Rewards, Sampling
from workers.tasks.base import TaskDefinition, check_rewards


class GRPOKeys(Section):
    beta: NonNegative | None = None  # of the KL penalty against the reference model
    num_generations: Annotated[int, Field(ge=2)] | None = None
    rewards: Rewards = Field(default=[])
    generation: Sampling | None = None


def _detect_columns(names: list[str], known: set[str]) -> dict[str, str] | None:
    """Finds the prompt, and a reference completion if there is one."""
    found = detect_supervised(names, known)
    if found is None:
        return detect_prompt(names, known)
    if "messages" in {*found, *known}:
        return found | (detect_pair(names, known | {"prompt"}, rare=True) or {})
    return {"prompt": found["text"]} if "text" in found else found


def _guess_columns(names: list[str]) -> dict[str, str]:
    guess = guess_supervised(names)
    return {"prompt": guess["text"]} if "text" in guess else guess


def _cut_to_prompt(sequences: list[TokenSequence]) -> list[TokenSequence]:
    (whole,) = sequences
    start = whole.reply_start
    return [TokenSequence.of(whole.ids[:start].tolist(), [0.0] * start, start, whole.images)]


PROMPT_ONLY = DatasetType(
    compatible_roles=(PROMPT_ROLES | {"completion"}, {"messages", "completion"}),
    required_roles=({"prompt"}, {"messages"}),
    roles_help="prompt or messages, with any completion as the reference, for task: {task}",
    detect_columns=_detect_columns,
    guess_columns=_guess_columns,
    read_row=lambda *row: [read_prompt(*row)],
    finish_sequences=_cut_to_prompt,
    is_prompt_only=True,
)

GRPO = TaskDefinition(
    name="grpo",
    dataset_type=PROMPT_ONLY,
    loss_module="grpo",
    keys=GRPOKeys,
    defaults=lambda _: {"beta": 0.0, "num_generations": 8, "generation": {}},
    check_keys=lambda keys, _: check_rewards(keys.rewards, logged=("kl", "tied_groups", "answer_tokens")),
    max_lr=5e-5,
    max_epochs=1,
    lr_scale=0.1,
    needs_trained_model=True,
    goal=REWARD,
    preview_note="Training is on rollouts that the model samples from these prompts.",
)
