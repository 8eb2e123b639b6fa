"""Direct preference optimization: pairs of a chosen and a rejected completion."""

from dataclasses import replace
from itertools import takewhile

from workers.data.example import BadRow, TokenSequence
from workers.data.formats import column_names
from workers.data.formats.cells import texts_in
from workers.data.formats.column_names import PAIR_NAMES, PROMPT_NAMES, first_match
from workers.data.formats.conversations import Conversation, Formats, Row, read_conversation, read_messages
from workers.data.formats.dataset_type import PROMPT_ROLES, DatasetType
from workers.data.formats.messages import Message, chat_in, is_transcript, payload_in
from workers.sections import LOSS, Columns, Sweep
from workers.sections.base import NonNegative, Section
from workers.tasks.base import Faults, TaskDefinition

# The share of pairs that are ranked correctly, their reward margin, and that margin without β.
ACCURACY, MARGIN, LOG_RATIO = "reward_accuracy", "reward_margin", "log_ratio_margin"


def read_pair(row: Row, columns: Columns, formats: Formats, system: str | None) -> list[Conversation]:
    """Returns the chosen and the rejected conversation. Only what follows their shared prefix is trained."""
    names = str(columns.chosen), str(columns.rejected)
    sides = [_side(row, name, columns, formats, system) for name in names]
    chosen, rejected = (side.messages for side in sides)
    both = f'"{names[0]}" and "{names[1]}"'
    if chosen == rejected:
        raise BadRow("no_preference", f"the columns {both} are the same", "Change one")
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))))
    if not all(shared in side.replies for side in sides):
        raise BadRow("malformed", f"the columns {both} do not part at a reply", "Give them the same prompt")
    if sides[0].images != sides[1].images:
        raise BadRow("image", f"the columns {both} have different images", "Give them the same")
    return [replace(side, replies=[index for index in side.replies if index >= shared]) for side in sides]


def _side(row: Row, name: str, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    prompt_column = columns.prompt or columns.messages
    if is_transcript(row.get(name)):
        for column in (prompt_column, columns.input, columns.history):
            _check_has_prompt(row, name, column, formats)
        whole = Columns(messages=name, system=columns.system, tools=columns.tools, image=columns.image)
        return read_conversation(row, whole, formats, system)
    if not (prompt_column or "prompt" in formats):
        cause = f'there is no prompt, and column "{name}" is not a list of messages that has one'
        raise BadRow("malformed", cause, "Put the prompt in a column of its own, named in data.columns")
    before = _messages_in(row, prompt_column)
    if before[-1]["role"] == "assistant" if before else columns.messages:
        cause = f'column "{prompt_column}" is not messages that await a reply'
        raise BadRow("malformed", cause, 'End them with {"role": "user", "content": …}')
    mapping = {"prompt": prompt_column, "messages": None, "completion": name}
    return read_conversation(row, columns.model_copy(update=mapping), formats, system)


def _check_has_prompt(row: Row, name: str, prompt_column: str | None, formats: Formats) -> None:
    """Checks that a whole conversation includes what the prompt's column has, which it replaces."""
    if "prompt" in formats:
        cause = f'column "{name}" is a whole conversation, which leaves data.format.prompt no place'
        raise BadRow("unsupported", cause, "Remove that key")
    whole = read_messages(payload_in(row[name])["messages"])
    if before := _messages_in(row, prompt_column):
        before = before[:-1] if before[-1]["role"] == "assistant" else before
        has_it = whole[: len(before)] == before
    else:
        shown = "".join(message["content"] for message in whole)
        cell = row.get(prompt_column or "")
        has_it = all(text in " ".join(shown.split()) for text in texts_in(cell))
    if not has_it:
        cause = f'column "{name}" is a whole conversation, without what is in "{prompt_column}"'
        raise BadRow("malformed", cause, "Begin it with that, or make it the reply alone")


def _messages_in(row: Row, name: str | None) -> list[Message]:
    return read_messages(chat_in(row.get(name or ""), is_reply=False).get("messages", []))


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
    max_lr=5e-5,
    max_epochs=3,
    lr_scale=0.1,
    needs_trained_model=True,
    scores=(ACCURACY, MARGIN, LOG_RATIO),
    goal=ACCURACY,
    tie_breaker=LOG_RATIO,
    precomputes_reference=True,
)
