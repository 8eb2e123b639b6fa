"""Classification: SFT on rows whose reply is a label, answered by scoring every label."""

from dataclasses import replace

from workers.data.example import BadRow
from workers.data.formats.column_names import (
    CHAT_NAMES,
    detect_captioned,
    first_match,
    guess_supervised,
    is_metadata,
    plain_name,
)
from workers.data.formats.conversations import Conversation, Formats, Row, read_conversation
from workers.data.formats.dataset_type import PROMPT_ROLES, DatasetType
from workers.data.formats.turns import REASONING
from workers.metrics.classification import ACCURACY, MACRO_F1
from workers.sections import Columns
from workers.tasks.base import TaskDefinition
from workers.tasks.pretrain import PretrainKeys

_TEXT_NAMES = ("text", "sentence", "utterance", "prompt", "question", "query", "input")
LABEL_NAMES = ("label", "category", "class", "intent", "sentiment", "topic")


def _detect_columns(names: list[str], known: set[str]) -> dict[str, str] | None:
    if (found := detect_captioned(names, known)) is not None and "text" not in found:
        return found
    if first_match(names, *CHAT_NAMES):
        return None
    found = {}
    for role, usual in (("completion", LABEL_NAMES), ("prompt", _TEXT_NAMES)):
        if role not in known:
            free = [name for name in names if not (is_metadata(name) or name in found.values())]
            if len(named := [name for name in free if plain_name(name) in usual] or free) != 1:
                return None
            found[role] = named[0]
    return found


def _guess_columns(names: list[str]) -> dict[str, str]:
    label = first_match(names, *LABEL_NAMES) if len(names) > 1 else None
    guess = guess_supervised([name for name in names if name != label])
    return {
        "prompt": guess.get("text") or guess["prompt"],
        "completion": label or guess.get("completion", "label"),
    }


def _read_row(row: Row, columns: Columns, formats: Formats, system: str | None) -> list[Conversation]:
    """Strips the label, as many templates would. Two classes could otherwise have the same tokens."""
    chat = read_conversation(row, columns, formats, system)
    *before, reply = chat.messages
    if "tool_calls" in reply or reply.get(REASONING) or not reply["content"].strip():
        cause = "the last reply is a tool call or has reasoning, and so is no label"
        raise BadRow("unsupported", cause, "Leave only the label there")
    messages = [*before, reply | {"content": reply["content"].strip()}]
    return [replace(chat, messages=messages, written_label=reply["content"])]


LABELLED = DatasetType(
    compatible_roles=({*PROMPT_ROLES, "completion"}, {"messages"}),
    required_roles=({"prompt", "completion"}, {"image", "completion"}, {"messages"}),
    roles_help="prompt for the text and completion for its label, or messages, for task: {task}",
    detect_columns=_detect_columns,
    guess_columns=_guess_columns,
    read_row=_read_row,
    has_labels=True,
)

CLASSIFY = TaskDefinition(
    name="classify",
    dataset_type=LABELLED,
    loss_module="sft",
    keys=PretrainKeys,
    scores=(ACCURACY, MACRO_F1),
)
