"""What the data code needs to know of a task's rows. TRL calls this a dataset type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.data.example import TokenSequence
from workers.data.formats.column_names import OPTIONAL_NAMES, PAIR_NAMES, detect_captioned, guess_supervised
from workers.data.formats.conversations import Conversation, Formats, Row, read_supervised
from workers.sections import Columns, Format

PROMPT_ROLES = {"prompt", "input", "history"}
_REPLY_ROLES = ("reasoning", "label")


@dataclass(frozen=True)
class DatasetType:
    # A role is a key of `data.columns`. A row's roles fit in one compatible set, and cover one required set.
    compatible_roles: tuple[set[str], ...]
    required_roles: tuple[set[str], ...]
    roles_help: str
    # From a file's column names and the roles that the spec has set: the other roles, or None if in doubt.
    detect_columns: Callable[[list[str], set[str]], dict[str, str] | None]
    guess_columns: Callable[[list[str]], dict[str, str]]  # for `init`, and for the advice in an error
    # From a row, its columns, its format strings and the default system prompt: what to tokenize.
    read_row: Callable[[Row, Columns, Formats, str | None], Sequence[Conversation | str]] = read_supervised
    finish_sequences: Callable[[list[TokenSequence]], list[TokenSequence]] = list  # may raise `BadRow`

    sequence_names: tuple[str, ...] = ()  # where a row is several sequences that the loss compares
    is_prompt_only: bool = False  # its completions are sampled during training
    joins_documents: bool = False  # rows are plain text, concatenated and cut into blocks
    is_supervised: bool = False  # any of a row's tokens may be targets, as `data.train_on` says
    has_labels: bool = False  # its last reply is one of a few texts, and an answer is the likeliest of those

    @property
    def takes_pairs(self) -> bool:
        return any(PAIR_NAMES.keys() <= roles for roles in self.compatible_roles)

    @property
    def prompt_index(self) -> int:
        """The index of the sequence that has the prompt to generate from."""
        return 0 if self.sequence_names else -1

    def misfit(self, roles: set[str]) -> str | None:
        """Returns an optional role that the others leave no place for, such as `input` beside `messages`."""
        main, optional = roles - OPTIONAL_NAMES.keys(), roles & OPTIONAL_NAMES.keys()
        if "text" not in main:
            optional -= {"system", "tools", "image"}
        places = {role for compatible in self.compatible_roles if main <= compatible for role in compatible}
        return min(optional - places, default=None)

    def mapping_fault(self, columns: Columns | None, format_: Format | None, task: str) -> str | None:
        """Says why these cannot describe a row. Beside a format string, other roles may still be detected."""
        mapped, formatted = (set(section.named) if section else set() for section in (columns, format_))
        named = mapped | formatted
        roles = named - {"system", "tools", "image"}
        if both := mapped & formatted:
            return f"names {min(both)}, which has a format string too. Keep one"
        if (sides := roles & PAIR_NAMES.keys()) and not self.takes_pairs:
            return f"names {min(sides)}, which is for preference pairs. Set task: dpo, or remove it"
        if (marks := roles & {*_REPLY_ROLES}) and not self.is_supervised:
            return f"names {min(marks)}, which task: {task} has no use for. Remove it"
        is_detected = formatted or not columns or (mapped and mapped <= OPTIONAL_NAMES.keys())
        is_complete = is_detected or any(required <= named for required in self.required_roles)
        if not (is_complete and any(roles <= compatible for compatible in self.compatible_roles)):
            return f"must name {self.roles_help.format(task=task)}"
        if ("text" in roles or self.joins_documents) and (extra := named - roles):
            return f"names {min(extra)}, which plain text has no place for. Remove it"
        return None


# SFT's, and the one for rows that are read for no task, such as a tokenizer's corpus.
SUPERVISED = DatasetType(
    compatible_roles=({*PROMPT_ROLES, "completion", *_REPLY_ROLES}, {"messages", *_REPLY_ROLES}, {"text"}),
    required_roles=({"prompt", "completion"}, {"image", "completion"}, {"messages"}, {"text"}),
    roles_help="prompt and completion, or messages, or text",
    detect_columns=detect_captioned,
    guess_columns=guess_supervised,
    is_supervised=True,
)
