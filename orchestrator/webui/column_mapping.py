"""Which column of a data file has which role: what the page proposes, and what stays of earlier choices."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.dataprep.image_detection import have_images
from orchestrator.preflight.label_guess import count_labels
from workers.data.formats.column_names import PAIR_NAMES, has_pairs, image_column
from workers.data.formats.columns import UnknownColumns
from workers.data.sources import find_sources
from workers.errors import InputError
from workers.sections import Data
from workers.tasks import DEFAULT_TASK, TASKS
from workers.tasks.classify import CLASSIFY
from workers.tasks.dpo import DPO

# A row's shape is named for the role of its first column.
SHAPES = {"prompt": "a prompt", "messages": "a chat", "text": "plain text"}
SHAPE_LABEL = "Each row has"
MAIN_ROLES = (*SHAPES, "completion", *PAIR_NAMES, "image")
OTHER_ROLES = ("input", "system", "history", "tools", "reasoning", "label")  # found by name, unless chosen


@dataclass(frozen=True)
class DataFile:
    path: Path
    encoding: str | None = None
    sheet: str | None = None
    ignored: tuple[str, ...] = ()

    def section(self) -> dict[str, Any]:
        """Returns the keys of the spec's `data` that say how to read it."""
        train = [{"path": str(self.path), "sheet": self.sheet}] if self.sheet else str(self.path)
        keys = {"train": train, "encoding": self.encoding, "ignore_columns": [*self.ignored]}
        return {key: value for key, value in keys.items() if value}


@dataclass(frozen=True)
class ColumnMapping:
    names: list[str]  # of all the file's columns
    shape: str  # a key of SHAPES
    roles: dict[str, str]  # the column of each of MAIN_ROLES that has one
    is_guess: bool
    notes: tuple[str, ...] = ()  # on choices made in reading the file


def shapes_of(task: str) -> list[str]:
    compatible = TASKS[task].dataset_type.compatible_roles
    return [shape for shape in SHAPES if any(shape in roles for roles in compatible)]


def roles_of(task: str, shape: str) -> list[str]:
    """Lists the roles that a row of this shape can have."""
    own = next((roles for roles in TASKS[task].dataset_type.compatible_roles if shape in roles), set())
    shared = set() if shape == "text" else {"system", "tools", "image"}
    return [role for role in (*MAIN_ROLES, *OTHER_ROLES) if role in own | shared]


def find_mapping(file: DataFile, task: str = DEFAULT_TASK.name) -> ColumnMapping:
    dataset_type, notes = TASKS[task].dataset_type, tuple[str, ...]()
    try:
        (source,) = find_sources(Data(**file.section(), bad_rows="skip"), dataset_type)
    except UnknownColumns as unknown:
        names, roles, is_guess = unknown.names, unknown.vision_guess or unknown.guess, True
    except InputError:
        if not dataset_type.has_labels:
            raise
        # Any two columns suit a classifier, so it may be in doubt of a sheet, or of images, where SFT is not.
        names, roles, is_guess = (found := find_mapping(file)).names, found.roles, True
    else:
        roles, is_guess, notes = source.columns.named, False, source.notes
        names = [*(name for name in roles.values() if name in source.config.first_names), *source.unused]
        if have_images([source]) and (image := image_column(list(source.unused))):
            roles["image"] = image
    shape = next((shape for shape in shapes_of(task) if shape in roles), shapes_of(task)[0])
    main = {role: roles.get(role, "") for role in roles_of(task, shape) if role in MAIN_ROLES}
    return ColumnMapping(
        names, shape, {role: name for role, name in main.items() if name in names}, is_guess, notes
    )


def propose_task(file: DataFile) -> str:
    """Returns the task that the rows look made for, as `init` would choose it."""
    found = find_mapping(file)
    if has_pairs(found.names):
        return DPO.name
    with suppress(InputError, ValueError):  # which Preview will show
        columns = found.roles if found.is_guess else None
        if count_labels(find_sources(Data.model_validate(file.section() | {"columns": columns}))):
            return CLASSIFY.name
    return DEFAULT_TASK.name


def keep_choices(chosen: dict[str, str | None], proposed: dict[str, str], names: list[str]) -> dict[str, str]:
    """Returns the roles that the columns have now. `chosen` has None for a role that is to have no column."""
    kept = {role: name for role, name in chosen.items() if name is None or name in names}
    free = {role: name for role, name in proposed.items() if name not in kept.values()}
    # A role whose proposed column is taken gets the one that a kept choice has set free.
    spare = (name for role, name in free.items() if role in kept)
    new = {role: free.get(role) or next(spare, None) for role in proposed if role not in kept}
    return {role: name for role, name in (kept | new).items() if name}
