"""The tab that starts a run."""

import re
from collections.abc import Callable
from typing import Any

import gradio as gr

from orchestrator.dataprep.image_detection import with_sources
from orchestrator.preflight.init_spec import DEFAULT_MODEL, DEFAULT_VISION_MODEL
from orchestrator.preflight.preview import preview
from orchestrator.specs import load_spec
from orchestrator.webui import panels
from orchestrator.webui.form import NO_IMAGES, OWN_TEMPLATE, SHAPES, TRIALS, Form, find_mapping, spec_tree
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_processes import RunProcesses
from workers.errors import OrchestratorError
from workers.sections import TEMPLATES, Lora, Train

_FIRST_LABELS = {"prompt": "Prompt column", "messages": "Chat column", "text": "Text column"}
_EXAMPLES = 3

Updates = dict[Any, Any]


class NewRun:
    def __init__(self, policy: PathPolicy, jobs: RunProcesses) -> None:
        self._access, self._jobs = policy, jobs
        self._fields: dict[str, Any] = {}  # by the names in `Form`
        with gr.Row():
            with gr.Column():
                self._lay_out_data()
            with gr.Column():
                self._lay_out_training()
                with gr.Row():
                    self._look, self._start = gr.Button("Preview"), gr.Button("Start", variant="primary")
                self._said = gr.HTML(elem_id="said")
                self._shown = gr.HTML(elem_id="examples")

    def _lay_out_data(self) -> None:
        own = self._fields
        own["model"] = gr.Textbox(
            DEFAULT_MODEL, label="Model", info="A Hugging Face id, or a folder on the server"
        )
        own["upload"] = gr.File(label="Data: CSV, JSON, Parquet, xlsx or text", height=170)
        own["named"] = gr.Textbox(label="Or a file on the server", placeholder="data/train.csv")
        own["shape"] = gr.Radio(
            [(words, key) for key, words in SHAPES.items()], value="prompt", label="Each row has"
        )
        with gr.Row():
            own["first"] = gr.Dropdown(
                [], label=_FIRST_LABELS["prompt"], interactive=True, allow_custom_value=True
            )
            own["answer"] = gr.Dropdown([], label="Answer column", interactive=True, allow_custom_value=True)
            own["image"] = gr.Dropdown([], label="Image column", interactive=True, allow_custom_value=True)
        with gr.Accordion("System prompt and template", open=False):
            own["system"] = gr.Textbox(label="System prompt", lines=2)
            own["template"] = gr.Radio([OWN_TEMPLATE, *TEMPLATES], value=OWN_TEMPLATE, label="Chat template")

    def _lay_out_training(self) -> None:
        own, lora, train = self._fields, Lora(), Train()
        own["search"] = gr.Checkbox(
            label="Search for me", info=f"Tries {TRIALS} settings of rank, alpha and rate"
        )
        with gr.Row():
            own["rank"] = gr.Number(lora.r, label="Rank", precision=0, min_width=90)
            own["alpha"] = gr.Number(lora.alpha, label="Alpha", min_width=90)
            own["rate"] = gr.Number(train.lr, label="Learning rate", step=1e-5, min_width=90)
        with gr.Row():
            own["epochs"] = gr.Number(train.epochs, label="Epochs", min_width=90)
            own["batch_size"] = gr.Number(train.batch_size, label="Batch size", precision=0, min_width=90)
            own["max_rows"] = gr.Number(0, label="Row limit (0: all)", precision=0, min_width=90)
        own["name"] = gr.Textbox(label="Name", placeholder="The data file's")

    def wire(self, show_run: Callable[[str], Updates], run_parts: list[Any]) -> None:
        own, said = self._fields, [self._said, self._shown]
        everything, mapping = set(own.values()), [own["shape"], own["first"], own["answer"], own["image"]]

        def start(values: Updates) -> Updates:
            try:
                self._examples(values)
                name = self._jobs.start(spec_tree(self._form(values), self._access, keep_upload=True))
            except OrchestratorError as error:
                return self._problem(error)
            return {self._said: ""} | show_run(name)

        gr.on(
            [own["upload"].upload, own["upload"].clear, own["named"].blur, own["named"].submit],
            self._read_columns,
            [own["upload"], own["named"], seen := gr.State()],
            [*mapping, *said, seen],
            show_progress="hidden",
        )
        own["shape"].change(self._reshape, own["shape"], mapping[1:], show_progress="hidden")
        searched = [own["rank"], own["alpha"], own["rate"]]
        own["search"].change(
            lambda on: [gr.update(interactive=not on)] * 3, own["search"], searched, show_progress="hidden"
        )
        self._look.click(self._preview, everything, said, api_name="preview", show_progress_on=self._shown)
        self._start.click(
            start, everything, [*said, *run_parts], api_name="start", show_progress_on=self._said
        )

    def _read_columns(self, upload: str | None, named: str, seen: Any) -> tuple[Any, ...]:
        """The user's choices stand until the file changes."""
        if (source := (upload, (named or "").strip())) == (seen or (None, "")):
            return (gr.skip(),) * 7
        none = gr.update(choices=[], value=None)
        try:
            found = find_mapping(self._access.data_file(upload, named))
        except OrchestratorError as error:
            return (
                gr.skip(),
                none,
                none,
                none,
                self._problem(error)[self._said] if any(source) else "",
                "",
                source,
            )
        first, answer = (gr.update(choices=found.names, value=name) for name in (found.first, found.answer))
        words = f"The columns are {'a guess' if found.is_guess else 'chosen by name'}. Check with Preview."
        image = gr.update(choices=[NO_IMAGES, *found.names], value=found.image or NO_IMAGES)
        words += f" Images need a model that sees, such as {DEFAULT_VISION_MODEL}." * bool(found.image)
        return found.shape, first, answer, image, panels.message(words), "", source

    def _reshape(self, shape: str) -> tuple[Any, ...]:
        shown = (gr.update(visible=on) for on in (shape == "prompt", shape != "text"))
        return gr.update(label=_FIRST_LABELS[shape]), *shown

    def _preview(self, values: Updates) -> Updates:
        try:
            return {self._said: "", self._shown: self._examples(values)}
        except OrchestratorError as error:
            return self._problem(error)

    def _examples(self, values: Updates) -> str:
        spec, sources = with_sources(load_spec(spec_tree(self._form(values), self._access)))
        return panels.examples(list(preview(spec, sources, _EXAMPLES)))

    def _form(self, values: Updates) -> Form:
        return Form(**{name: values[field] for name, field in self._fields.items()})

    def _problem(self, error: OrchestratorError) -> Updates:
        words = re.sub(re.escape(str(self._access.transfers)) + r"/\w+/", "", str(error))
        return {self._said: panels.message(words, "problem"), self._shown: ""}
