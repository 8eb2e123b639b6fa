"""The tab that starts a run."""

import re
from collections.abc import Callable
from typing import Any

import gradio as gr

from orchestrator.dataprep.sources import resolve_sources
from orchestrator.preflight.init_spec import DEFAULT_MODEL, DEFAULT_VISION_MODEL
from orchestrator.preflight.preview import preview
from orchestrator.specs import load_spec
from orchestrator.webui import panels
from orchestrator.webui.form import (
    ENCODINGS,
    FORMATS,
    NO_IMAGES,
    OWN_TEMPLATE,
    UNICODE,
    Form,
    chosen_encoding,
    find_mapping,
    has_labels,
    spec_tree,
)
from orchestrator.webui.panels import Updates
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_processes import RunProcesses
from workers.errors import OrchestratorError
from workers.sections import TEMPLATES, Lora, Train

_FIRST_LABELS = {"prompt": "Prompt column", "messages": "Chat column", "text": "Text column"}
_COLUMN_LABELS = {"first": _FIRST_LABELS["prompt"], "answer": "Answer column", "image": "Image column"}
_IGNORED_LABEL = "Columns to leave out"
_EXAMPLES = 3


class NewRunTab:
    def __init__(self, policy: PathPolicy, processes: RunProcesses) -> None:
        self._policy, self._processes = policy, processes
        self._fields: dict[str, gr.Component] = {}  # by the names in `Form`
        with gr.Row():
            with gr.Column():
                self._lay_out_data()
            with gr.Column():
                self._lay_out_training()
                with gr.Row():
                    self._preview_button = gr.Button("Preview")
                    self._start_button = gr.Button("Start", variant="primary")
                self._message = gr.HTML(elem_id="message")
                self._examples = gr.HTML(elem_id="examples")

    def _lay_out_data(self) -> None:
        fields = self._fields
        hint = "A Hugging Face id, or a folder on the server"
        fields["model"] = gr.Textbox(DEFAULT_MODEL, label="Model", info=hint)
        fields["upload"] = gr.File(label="Data: CSV, JSON, Parquet, xlsx or text", height=170)
        encodings = [(f"{name} ({label})", name) for name, label in ENCODINGS.items()]
        fields["path"] = gr.Textbox(label="Or a file on the server", placeholder="data/train.csv")
        fields["encoding"] = gr.Dropdown(encodings, value=UNICODE, label="Encoding", allow_custom_value=True)
        formats = [(label, key) for key, label in FORMATS.items()]
        fields["shape"] = gr.Radio(formats, value="prompt", label="Each row has")
        with gr.Row():
            for name, label in _COLUMN_LABELS.items():
                fields[name] = gr.Dropdown([], label=label, interactive=True, allow_custom_value=True)
        hint = "The model then picks one of them, and is scored by accuracy and F1."
        fields["classify"] = gr.Checkbox(label="The answers are labels", info=hint)
        fields["ignored"] = gr.Dropdown(
            [], label=_IGNORED_LABEL, multiselect=True, interactive=True, allow_custom_value=True
        )
        with gr.Accordion("System prompt and template", open=False):
            fields["system"] = gr.Textbox(label="System prompt", lines=2)
            templates = [OWN_TEMPLATE, *TEMPLATES]
            fields["template"] = gr.Radio(templates, value=OWN_TEMPLATE, label="Chat template")

    def _lay_out_training(self) -> None:
        fields, lora, train = self._fields, Lora(), Train()
        hint = "Finds the learning rate and the rank. It takes two to three times as long."
        fields["search"] = gr.Checkbox(label="Search for me", info=hint)
        with gr.Row():
            fields["rank"] = gr.Number(lora.r, label="Rank", precision=0, min_width=90)
            fields["alpha"] = gr.Number(lora.alpha, label="Alpha", min_width=90)
            fields["learning_rate"] = gr.Textbox(train.lr, label="Learning rate", min_width=90)
        with gr.Row():
            fields["epochs"] = gr.Textbox(train.epochs, label="Epochs", min_width=90)
            fields["batch_size"] = gr.Number(train.batch_size, label="Batch size", precision=0, min_width=90)
            fields["max_rows"] = gr.Number(0, label="Row limit (0: all)", precision=0, min_width=90)
        fields["name"] = gr.Textbox(label="Name", placeholder="The data file's")

    def bind_events(self, show_run: Callable[[str], Updates], run_outputs: list[gr.Component]) -> None:
        fields, quiet = self._fields, {"show_progress": "hidden"}
        feedback = [self._message, self._examples]
        columns = [fields[name] for name in _COLUMN_LABELS]
        searched = [fields["rank"], fields["alpha"], fields["learning_rate"]]

        def start(values: Updates) -> Updates:
            try:
                self._render_examples(values)
                name = self._processes.start(spec_tree(self._form(values), self._policy, keep_upload=True))
            except OrchestratorError as error:
                return self._show_error(error)
            return {self._message: ""} | show_run(name)

        upload, path, encoding, last_source = fields["upload"], fields["path"], fields["encoding"], gr.State()
        data_changed = [upload.upload, upload.clear, path.blur, path.submit, encoding.change]
        mapping = [fields["shape"], *columns, fields["ignored"], fields["classify"], *feedback, last_source]
        gr.on(data_changed, self._read_columns, [upload, path, encoding, last_source], mapping, **quiet)
        fields["shape"].change(
            self._on_format_change, fields["shape"], [*columns, fields["classify"]], **quiet
        )
        search = fields["search"]
        search.change(lambda on: [gr.update(interactive=not on)] * len(searched), search, searched, **quiet)
        form = set(fields.values())
        self._preview_button.click(self._preview, form, feedback, show_progress_on=self._examples)
        self._start_button.click(start, form, [*feedback, *run_outputs], show_progress_on=self._message)

    def _read_columns(
        self, upload: str | None, path: str, encoding: str, last_source: object
    ) -> tuple[Any, ...]:
        """Fills in the column mapping when the file changes. Until then, the visitor's choices stand."""
        if (source := (upload, (path or "").strip(), encoding)) == (last_source or (None, "", UNICODE)):
            return (gr.skip(),) * 9
        empty = gr.update(choices=[], value=None)
        try:
            file, codec = self._policy.data_file(upload, path), chosen_encoding(encoding)
            found = find_mapping(file, codec)
        except OrchestratorError as error:
            problem = self._show_error(error)[self._message] if any(source[:2]) else ""
            return gr.skip(), empty, empty, empty, gr.update(choices=[], value=[]), False, problem, "", source
        first, answer = (gr.update(choices=found.names, value=name) for name in (found.first, found.answer))
        image = gr.update(choices=[NO_IMAGES, *found.names], value=found.image or NO_IMAGES)
        text = f"The columns are {'a guess' if found.is_guess else 'chosen by name'}. Check with Preview."
        if found.image:
            text += f" Images need a vision-language model, such as {DEFAULT_VISION_MODEL}."
        if classify := has_labels(file, codec, found):
            text += " The answers look like labels, so a classifier is proposed."
        ignored = gr.update(choices=found.names, value=[])
        return found.shape, first, answer, image, ignored, classify, panels.message(text), "", source

    def _on_format_change(self, shape: str) -> tuple[Any, ...]:
        shown = (gr.update(visible=on) for on in (shape == "prompt", shape != "text", shape != "text"))
        return gr.update(label=_FIRST_LABELS[shape]), *shown

    def _preview(self, values: Updates) -> Updates:
        try:
            return {self._message: "", self._examples: self._render_examples(values)}
        except OrchestratorError as error:
            return self._show_error(error)

    def _render_examples(self, values: Updates) -> str:
        spec, sources = resolve_sources(load_spec(spec_tree(self._form(values), self._policy)))
        return panels.examples(list(preview(spec, sources, _EXAMPLES)))

    def _form(self, values: Updates) -> Form:
        return Form(**{name: values[field] for name, field in self._fields.items()})

    def _show_error(self, error: OrchestratorError) -> Updates:
        text = re.sub(re.escape(str(self._policy.transfers)) + r"/\w+/", "", str(error))
        text = text.replace("data.encoding", "Encoding").replace("data.ignore_columns", _IGNORED_LABEL)
        return {self._message: panels.message(text, "problem"), self._examples: ""}
