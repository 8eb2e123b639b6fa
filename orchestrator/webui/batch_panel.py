"""The part of the Runs tab that answers every row of a file."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import gradio as gr

from orchestrator.inference.batch_answers import generate_file
from orchestrator.inference.model_source import open_source
from orchestrator.inference.prompts import find_prompt_files
from orchestrator.inference.table_files import SUFFIXES
from orchestrator.results import Run
from orchestrator.text import counted
from orchestrator.webui import panels
from orchestrator.webui.form import ENCODINGS, UNICODE
from orchestrator.webui.model_work import LongWork, ModelMemory, Outcome
from orchestrator.webui.panels import Updates
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_messages import LABELS, run_message
from orchestrator.webui.run_processes import RunProcesses
from workers.data.readers import ReaderOptions, kind_of, read
from workers.data.readers.workbook import sheet_names
from workers.errors import InputError, OrchestratorError
from workers.storage import digest, file_digest

_START = "Answer every row"
_AS_TRAINED = "As in training"
_ROWS_SHOWN = 5


class BatchPanel:
    def __init__(self, policy: PathPolicy, processes: RunProcesses, memory: ModelMemory) -> None:
        self._policy, self._processes = policy, processes
        gr.HTML(panels.legend("You get the file back, with the tuned model's answer added to each row."))
        self._upload = gr.File(label=LABELS["--file"], height=150, elem_id="prompts")
        choosing: dict[str, Any] = {"interactive": True, "allow_custom_value": True, "min_width": 240}
        with gr.Row():
            self._sheet = gr.Dropdown([], label=LABELS["--sheet"], visible=False, **choosing)
            self._column = gr.Dropdown([(_AS_TRAINED, "")], value="", label=LABELS["--column"], **choosing)
            encodings = [(f"{name} ({label})", name) for name, label in ENCODINGS.items() if name != UNICODE]
            encodings = [(_AS_TRAINED, ""), ("UTF-8", "utf-8"), *encodings]
            self._encoding = gr.Dropdown(encodings, value="", label=LABELS["--encoding"], **choosing)
        hint = "Such as a prompt that is too long. Otherwise no row is answered until those are corrected."
        self._skip = gr.Checkbox(label=LABELS["--skip-bad-rows"], info=hint)
        self.work = LongWork(_START, "answers", "The answered file", policy, memory)

    def bind_events(self, choice: gr.Dropdown) -> None:
        inputs = [choice, self._upload, self._sheet, self._column, self._encoding]
        changed = [self._upload.upload, self._upload.clear, self._sheet.input, self._encoding.input]
        outputs = [self._sheet, self._column, self.work.result, self.work.file]
        gr.on(
            changed, self._list_columns, inputs, outputs, show_progress="hidden", trigger_mode="always_last"
        )
        self.work.bind(self._prepare, [*inputs, self._skip])

    def _file(self, upload: str | None) -> Path:
        if not upload:
            raise InputError("There is no file yet. Upload one under --file.")
        return self._policy.data_file(upload, None)

    def _list_columns(
        self, name: str | None, upload: str | None, sheet: str | None, column: str, encoding: str
    ) -> Updates:
        """Offers the file's sheets and columns. What was chosen stays, where the file has it."""
        if not upload:
            return {self.work.result: "", self.work.file: gr.update(visible=False)}
        sheets, names, problem = list[str](), list[str](), ""
        try:
            file = self._file(upload)
            sheets = sheet_names(str(file)) if kind_of(str(file)) == ".xlsx" else []
            sheet = sheet if sheet in sheets else None
            with open_source(self._processes.trained(name)) as source:
                files = find_prompt_files(str(file), source, None, sheet, encoding or None)
            names = list(dict.fromkeys(key for row in islice(files.rows(), 100) for key in row.parse()))
        except OrchestratorError as error:
            problem = panels.message(run_message(str(error), self._policy, _START), "problem")
        columns = [(_AS_TRAINED, ""), *((name, name) for name in names)]
        return {
            self._sheet: gr.update(choices=sheets, value=sheet, visible=len(sheets) > 1),
            self._column: gr.update(choices=columns, value=column if column in names else ""),
            self.work.result: problem,
            self.work.file: gr.update(visible=False),
        }

    def _prepare(
        self, name: str | None, upload: str | None, sheet: str | None, column: str, encoding: str, skip: bool
    ) -> Callable[[], Outcome]:
        reading = {"sheet": sheet or None, "column": column or None, "encoding": encoding or None}
        return partial(self._answer, self._processes.trained(name), self._file(upload), reading, skip)

    def _answer(self, run: Run, file: Path, reading: dict[str, Any], skip: bool) -> Outcome:
        # The same file gets the same folder, where the answers so far are kept if the work is stopped.
        folder = self._policy.home / "answers" / digest([run.path, file_digest(file)])[:16]
        kind = kind_of(str(file))
        target = folder / f"{file.name.partition('.')[0]}-answered{kind if kind in SUFFIXES else '.csv'}"
        target.unlink(missing_ok=True)  # which a visitor who left never took
        report = generate_file(run, file, target, skip_bad_rows=skip, **reading)
        shown = [*report.prompt_columns, report.answer_column, *filter(None, [report.confidence_column])]
        options = ReaderOptions(lambda names, _: report.answer_column in names)
        rows = [record.parse() for record in islice(read(str(target), options), _ROWS_SHOWN)]
        summary = f"Answered {report.answered:,} of {counted(report.rows, 'row')} with {run.name}."
        notes = [run_message(note, self._policy, _START) for note in report.notes]
        return panels.answers(summary, notes, [{key: row.get(key) for key in shown} for row in rows]), target
