"""The form's fields that follow the data file: its sheet, the task and the columns."""

from dataclasses import dataclass, replace
from typing import Any

import gradio as gr

from orchestrator.preflight.init_spec import DEFAULT_VISION_MODEL
from orchestrator.webui.column_mapping import (
    MAIN_ROLES,
    OTHER_ROLES,
    SHAPE_LABEL,
    SHAPES,
    ColumnMapping,
    DataFile,
    find_mapping,
    keep_choices,
    propose_task,
    roles_of,
    shapes_of,
)
from orchestrator.webui.form import ENCODINGS, REWARDS, data_file
from orchestrator.webui.messages import LABELS, TASK_LABELS
from orchestrator.webui.panels import Updates
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.review import file_version, message
from workers.data.readers import kind_of
from workers.data.readers.workbook import sheet_names
from workers.errors import OrchestratorError
from workers.tasks import DEFAULT_TASK, TASKS

_TASK_HINTS = {
    "sft": "The model learns to write each row's answer.",
    "classify": "The answers are labels. The model picks one, and is scored by accuracy and F1.",
    "dpo": "Each row has a better answer (chosen) and a worse one (rejected).",
    "grpo": "The model tries several answers to each prompt, and learns from those that earn the reward.",
    "pretrain": "The model learns the words and style of plain text, which is joined and cut into blocks.",
}
_ROLE_HINTS = {
    "input": "Shown after the prompt",
    "system": "Each row's own system prompt",
    "history": "Earlier turns",
    "tools": "Those that it may call",
    "reasoning": "Thoughts before the answer",
    "label": "Rows marked bad are dropped",
}
_NONE, _AUTOMATIC = ("(none)", ""), ("(automatic)", "")
_QUIET: dict[str, Any] = {
    "show_progress": "hidden",
    "concurrency_id": "columns",
    "trigger_mode": "always_last",
}


@dataclass(frozen=True)
class _Reading:
    """What the fields were last filled in from."""

    sources: tuple[object, ...] = ()  # the fields that name the file: as they came, and as they were left
    chosen_task: str = DEFAULT_TASK.name
    proposed_task: str = DEFAULT_TASK.name
    found: ColumnMapping | None = None


class DataFields:
    def __init__(self, policy: PathPolicy) -> None:
        self._policy, self._reading = policy, gr.State(_Reading())
        self.fields: dict[str, Any] = {}  # by the names in `Form`
        self.columns: dict[str, gr.Dropdown] = {}  # by role
        self._lay_out_file()
        self._lay_out_columns()
        self._inputs = {*self.fields.values(), *self.columns.values(), self._reading}
        filled = [self.fields[name] for name in ("sheet", "task", "shape", "reward", "ignored")]
        self._outputs = [*filled, *self.columns.values(), self._note, self._reading]

    def _lay_out_file(self) -> None:
        fields = self.fields
        label = f"{LABELS['data.train']}: CSV, JSON, Parquet, xlsx or text"
        fields["upload"] = gr.File(label=label, height=170, elem_id="data")
        fields["path"] = gr.Textbox(
            "", label="Or a file on the server", placeholder="data/train.csv", max_lines=1
        )
        encodings = [(f"{name} ({label})", name) for name, label in ENCODINGS.items()]
        fields["encoding"] = _dropdown(LABELS["data.encoding"], encodings)
        fields["sheet"] = _dropdown(LABELS["data.train.sheet"], [_AUTOMATIC], visible=False)
        self._note = gr.HTML(elem_id="file-note")

    def _lay_out_columns(self) -> None:
        fields, task = self.fields, DEFAULT_TASK.name
        shown = roles_of(task, "prompt")
        fields["task"] = gr.Dropdown(_pairs(TASK_LABELS), value=task, label="Task", info=_TASK_HINTS[task])
        fields["shape"] = _dropdown(SHAPE_LABEL, _pairs(SHAPES))
        with gr.Row():
            for role in MAIN_ROLES:
                self.columns[role] = _dropdown(LABELS[f"data.columns.{role}"], [_NONE], visible=role in shown)
        label, hint = LABELS["objective.rewards"], "What makes the model's answer a good one"
        fields["reward"] = gr.Dropdown(_pairs(REWARDS), label=label, info=hint, visible=False)
        with gr.Accordion("Other columns", open=False) as self.other_columns:
            fields["ignored"] = _dropdown(LABELS["data.ignore_columns"], [], multiselect=True)
            with gr.Row():
                for role in OTHER_ROLES:
                    self.columns[role] = _dropdown(
                        LABELS[f"data.columns.{role}"], [_AUTOMATIC], info=_ROLE_HINTS[role]
                    )

    def bind_events(self) -> None:
        upload, path, task, shape = (self.fields[name] for name in ("upload", "path", "task", "shape"))
        triggers = [upload.upload, upload.clear, path.blur, path.submit]
        self.read_on([*triggers, self.fields["encoding"].change, self.fields["sheet"].input])
        task.input(self._on_task, self._inputs, self._outputs, **_QUIET)
        shape.input(self._shown_columns, [task, shape], [*self.columns.values()], **_QUIET)

    def read_on(self, triggers: list[Any]) -> Any:
        """Fills in the fields if the file has changed. Returns the event, which another may follow."""
        return gr.on(triggers, self._on_file, self._inputs, self._outputs, **_QUIET)

    def _on_file(self, values: Updates) -> Any:
        last: _Reading = values[self._reading]
        if self._source(values, values[self.fields["sheet"]]) in last.sources:
            return gr.skip()
        return self._read(values, may_propose=values[self.fields["task"]] == last.proposed_task)

    def _on_task(self, values: Updates) -> Any:
        if values[self.fields["task"]] == values[self._reading].chosen_task:
            return gr.skip()
        return self._read(values, may_propose=False)

    def _source(self, values: Updates, sheet: str | None) -> object:
        upload, path, encoding = (values[self.fields[name]] for name in ("upload", "path", "encoding"))
        return upload, (path or "").strip(), file_version(self._policy, upload, path), encoding, sheet or ""

    def _read(self, values: Updates, may_propose: bool) -> Updates:
        """A file that is missing or cannot be read leaves the choices as they are, for the next one."""
        given = {name: values[field] for name, field in self.fields.items()}
        last, task, sheet = values[self._reading], given["task"], given["sheet"]
        sheets: list[str] = []
        try:
            file = data_file(self._policy, given["upload"], given["path"], given["encoding"])
            sheets = sheet_names(str(file.path)) if kind_of(str(file.path)) == ".xlsx" else []
            sheet = sheet if sheet in sheets else ""
            updates = self._filled(values, replace(file, sheet=sheet or None), may_propose)
        except OrchestratorError as error:
            has_file = given["upload"] or (given["path"] or "").strip()
            updates = self._for_task(task, given["shape"] if given["shape"] in shapes_of(task) else None)
            updates[self._note] = message(str(error), self._policy, "problem") if has_file else ""
            updates[self._reading] = replace(last, chosen_task=task)
        choices = [_AUTOMATIC, *sheets]
        updates[self.fields["sheet"]] = gr.update(choices=choices, value=sheet, visible=len(sheets) > 1)
        sources = self._source(values, given["sheet"]), self._source(values, sheet)
        return updates | {self._reading: replace(updates[self._reading], sources=sources)}

    def _filled(self, values: Updates, file: DataFile, may_propose: bool) -> Updates:
        last: _Reading = values[self._reading]
        task, shape = values[self.fields["task"]], values[self.fields["shape"]]
        chosen = {role: values[field] or None for role, field in self.columns.items()}
        before = {chosen[role] for role in roles_of(task, shape) if role in MAIN_ROLES} - {None}
        found, proposed_task, notes = find_mapping(file, task), last.proposed_task, []
        if may_propose and not (before and before <= {*found.names}):
            if (proposed_task := propose_task(file)) != task:
                notes.append(f"The rows look made for task: {proposed_task}.")
            task, found = proposed_task, find_mapping(file, proposed_task)
        was_chosen = shape in shapes_of(task) and len(shapes_of(last.chosen_task)) > 1
        shape = shape if was_chosen and chosen[shape] in found.names else found.shape
        # An empty field is a choice only if a column was proposed for it.
        emptied = last.found.roles if last.found else {}
        kept = {role: chosen[role] for role in roles_of(task, shape) if chosen[role] or role in emptied}
        proposed = {role: name for role, name in found.roles.items() if role in roles_of(task, shape)}
        roles = keep_choices(kept, proposed, found.names)
        updates = self._for_task(task, shape)
        for role, field in self.columns.items():
            hidden = chosen[role] if role not in roles_of(task, shape) and chosen[role] in found.names else ""
            choices = [_NONE if role in MAIN_ROLES else _AUTOMATIC, *found.names]
            updates[field] |= {"choices": choices, "value": roles.get(role, hidden)}
        ignored = [name for name in values[self.fields["ignored"]] or [] if name in found.names]
        updates[self.fields["ignored"]] = gr.update(choices=found.names, value=ignored)
        text = " ".join([*found.notes, *notes, *_notes_on_columns(kept, roles, found)])
        updates[self._note] = message(text, self._policy)
        return updates | {self._reading: _Reading((), task, proposed_task, found)}

    def _for_task(self, task: str, shape: str | None) -> Updates:
        shapes = {name: SHAPES[name] for name in shapes_of(task)}
        shape = shape or next(iter(shapes))
        return self._shown_columns(task, shape) | {
            self.fields["task"]: gr.update(value=task, info=_TASK_HINTS[task]),
            self.fields["shape"]: gr.update(choices=_pairs(shapes), value=shape, visible=len(shapes) > 1),
            self.fields["reward"]: gr.update(visible=TASKS[task].dataset_type.is_prompt_only),
        }

    def _shown_columns(self, task: str, shape: str) -> Updates:
        return {
            field: gr.update(visible=role in roles_of(task, shape)) for role, field in self.columns.items()
        }


def _notes_on_columns(
    chosen: dict[str, str | None], roles: dict[str, str], found: ColumnMapping
) -> list[str]:
    if chosen.items() & roles.items():
        gone = [f'"{name}"' for name in chosen.values() if name not in (None, *found.names)]
        but = f", but this file has no column {' or '.join(gone)}" if gone else ""
        notes = [f"The columns stay as they were{but}."]
    else:
        notes = [f"The columns are {'a guess' if found.is_guess else 'chosen by name'}."]
    if "image" in roles:
        notes.append(f"Images need a vision-language model, such as {DEFAULT_VISION_MODEL}.")
    return [*notes, "Check with “Preview”."]


def _pairs(labels: dict[str, str]) -> list[tuple[str, str]]:
    return [(label, name) for name, label in labels.items()]


def _dropdown(label: str, choices: list[tuple[str, str]], **options: Any) -> gr.Dropdown:
    """It takes any value, since an event that is under way may hold one of its earlier choices."""
    return gr.Dropdown(choices, label=label, interactive=True, allow_custom_value=True, **options)
