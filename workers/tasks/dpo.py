"""Direct preference optimization: pairs of a chosen and a rejected completion."""

from workers.data.example import BadRow, TokenSequence
from workers.data.formats import column_names
from workers.data.formats.column_names import PAIR_NAMES, PROMPT_NAMES, first_match
from workers.data.formats.dataset_type import PROMPT_ROLES, DatasetType
from workers.data.formats.preference_pairs import read_pair
from workers.sections import LOSS, Sweep
from workers.sections.base import NonNegative, Section
from workers.tasks.base import Faults, TaskDefinition

# The share of pairs that are ranked correctly, their reward margin, and that margin without β.
ACCURACY, MARGIN, LOG_RATIO = "reward_accuracy", "reward_margin", "log_ratio_margin"


class DPOKeys(Section):
    beta: NonNegative | None = None


def _check_keys(keys: DPOKeys, sweep: Sweep | None) -> Faults:
    if not keys.beta:
        yield "objective.beta", "is 0, so nothing is learned. Raise it"
    if sweep and "objective.beta" in sweep.space and sweep.metric in (LOSS, MARGIN):
        fix = f"Use {ACCURACY} or {LOG_RATIO}"
        yield "sweep.metric", f"is {sweep.metric}, which the searched beta scales. {fix}"


def _detect_columns(names: list[str], known: set[str]) -> dict[str, str] | None:
    """Finds both sides of a pair, and the prompt. There may be none, if each is a whole conversation."""
    sides = {role: first_match(names, *PAIR_NAMES[role]) or "" for role in PAIR_NAMES if role not in known}
    if not all(sides.values()):
        return None
    others = [name for name in names if name not in sides.values()]
    prompt = column_names.detect_prompt(others, known)
    return None if prompt is None and first_match(others, *PROMPT_NAMES) else sides | (prompt or {})


def _guess_columns(names: list[str]) -> dict[str, str]:
    texts = column_names.text_columns(names)
    usual = {"prompt": PROMPT_NAMES} | PAIR_NAMES if len(texts) > 2 else PAIR_NAMES
    known = {role: first_match(texts, *spellings) for role, spellings in usual.items()}
    rest = (name for name in texts if name not in known.values())
    return {role: name or next(rest, "…") for role, name in known.items()}


def _check_pair(sequences: list[TokenSequence]) -> list[TokenSequence]:
    if len(sequences) != 2:
        cause = "an answer has several replies, and the chat template rewrites the earlier ones"
        raise BadRow("template", cause, "Set model.chat_template: chatml")
    if sequences[0].ids.tobytes() == sequences[1].ids.tobytes():
        raise BadRow("no_preference", "both answers are the same once they are rendered", "Change one")
    return sequences


PREFERENCE = DatasetType(
    compatible_roles=({*PROMPT_ROLES, *PAIR_NAMES}, {"messages", *PAIR_NAMES}),
    required_roles=({*PAIR_NAMES},),
    roles_help="chosen and rejected, with prompt or messages, for task: {task}",
    detect_columns=_detect_columns,
    guess_columns=_guess_columns,
    read_row=read_pair,
    finish_sequences=_check_pair,
    sequence_names=("chosen", "rejected"),
)

DPO = TaskDefinition(
    name="dpo",
    dataset_type=PREFERENCE,
    loss_module="dpo",
    keys=DPOKeys,
    defaults=lambda _: {"beta": 0.1},
    check_keys=_check_keys,
    lr_scale=0.1,
    full_lr_scale=0.01,
    needs_trained_model=True,
    scores=(ACCURACY, MARGIN, LOG_RATIO),
    goal=ACCURACY,
    tie_breaker=LOG_RATIO,
    precomputes_reference=True,
)
