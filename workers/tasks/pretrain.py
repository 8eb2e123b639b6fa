"""Pretraining: next-token prediction on plain text, cut into blocks."""

from workers.data.formats.column_names import first_match, text_columns
from workers.data.formats.dataset_type import DatasetType
from workers.sections.base import Fraction, NonNegative, Section
from workers.tasks.base import TaskDefinition


class PretrainKeys(Section):
    label_smoothing: Fraction = 0.0
    focal_gamma: NonNegative = 0.0


def _detect_columns(names: list[str], known: set[str]) -> dict[str, str] | None:
    if "text" in known:
        return {}
    name = first_match(names, "text", "content", "document", "body")
    return {"text": name} if name else None


LANGUAGE_MODELING = DatasetType(
    compatible_roles=({"text"},),
    required_roles=({"text"},),
    roles_help="text, since task: {task} takes plain text",
    detect_columns=_detect_columns,
    guess_columns=lambda names: {"text": text_columns(names)[0]},
    joins_documents=True,
)

PRETRAIN = TaskDefinition(
    name="pretrain",
    dataset_type=LANGUAGE_MODELING,
    loss_module="sft",
    keys=PretrainKeys,
    preview_note="Training joins these rows, and cuts them into blocks of data.max_length tokens.",
)
