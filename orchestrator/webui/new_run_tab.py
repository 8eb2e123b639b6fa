"""The tab that starts a run."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gradio as gr

from orchestrator.preflight.init_spec import DEFAULT_MODEL
from orchestrator.webui.data_fields import DataFields
from orchestrator.webui.form import AUTO, OWN_TEMPLATE, Form, spec_tree
from orchestrator.webui.messages import LABELS
from orchestrator.webui.panels import Updates
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.review import Review, message, review_steps
from orchestrator.webui.run_processes import RunProcesses
from workers.errors import OrchestratorError
from workers.sections import TEMPLATES, Lora, Train
from workers.sections.data import MAX_LENGTH

_NOT_REVIEWED = "“Preview” shows what will be trained, checks every row and estimates the cost."
_STALE = "The settings have changed. Press “Preview” to check them."
_STYLE = """
.message.warning { border-left: 4px solid #e8590c; }
.message.ready { border-left: 4px solid #2f9e44; }
h3 { margin: 12px 0 4px; font-size: 15px; }
ul { padding-left: 18px; list-style-position: outside; }
li { margin: 2px 0; overflow-wrap: anywhere; }
.side { margin: 8px 0 -4px; font-weight: 600; }
"""


class NewRunTab:
    def __init__(self, policy: PathPolicy, processes: RunProcesses, closing: threading.Event) -> None:
        self._policy, self._processes, self._closing = policy, processes, closing
        self._fields: dict[str, Any] = {}  # by the names in `Form`
        self._review = gr.State()
        with gr.Row():
            with gr.Column():
                hint = "A Hugging Face id, or a folder on the server"
                self._fields["model"] = gr.Textbox(
                    DEFAULT_MODEL, label=LABELS["model.name"], info=hint, max_lines=1
                )
                self._data = DataFields(policy)
                self._fields |= self._data.fields
                self._lay_out_template()
            with gr.Column():
                self._lay_out_training()
                self._lay_out_limits()
                self._lay_out_review()

    def _lay_out_template(self) -> None:
        fields, templates = self._fields, [OWN_TEMPLATE, *TEMPLATES]
        with gr.Accordion("System prompt and template", open=False) as self._template_section:
            fields["system"] = gr.Textbox("", label=LABELS["data.system"], lines=2)
            fields["template"] = gr.Radio(templates, value=OWN_TEMPLATE, label=LABELS["model.chat_template"])
            hint = "For rows with reasoning, if the model's template has it off"
            fields["thinking"] = gr.Checkbox(label=LABELS["model.chat_template_kwargs"], info=hint)
            hint = "A row that has the template's own markers in its text is otherwise a bad row"
            fields["allow_markers"] = gr.Checkbox(label=LABELS["data.special_tokens"], info=hint)

    def _lay_out_training(self) -> None:
        fields, lora, train = self._fields, Lora(), Train()
        hint = "Finds the learning rate and the rank. It takes two to three times as long."
        fields["search"] = gr.Checkbox(label="Search for me", info=hint)
        with gr.Row():
            fields["rank"] = _whole_number("lora.r", lora.r)
            fields["alpha"] = gr.Number(lora.alpha, label=LABELS["lora.alpha"], min_width=110)
            fields["learning_rate"] = _number_or_auto("train.lr")
        with gr.Row():
            fields["epochs"] = _number_or_auto("train.epochs")
            fields["batch_size"] = _whole_number("train.batch_size", train.batch_size)
            fields["max_rows"] = gr.Number(
                0, label=f"{LABELS['data.max_rows']} (0: all)", precision=0, min_width=150
            )
        fields["name"] = gr.Textbox("", label="Name", placeholder="By default, the data file's", max_lines=1)

    def _lay_out_limits(self) -> None:
        fields = self._fields
        with gr.Accordion("Length, held-out rows and memory", open=False) as self._limits_section:
            with gr.Row():
                fields["max_length"] = _whole_number("data.max_length", MAX_LENGTH, " (tokens)")
                fields["held_out"] = _number_or_auto("data.eval_fraction", " (0 to 1)")
            hint = "auto drops them, but refuses to lose many to the default limit"
            choices = [AUTO, "drop", "truncate"]
            fields["overlong"] = gr.Radio(choices, value=AUTO, label=LABELS["data.overlong"], info=hint)
            hint = "For a model that does not fit in memory (QLoRA)"
            fields["four_bits"] = gr.Checkbox(label=LABELS["model.quantization"], info=hint)
            hint = "For a model that overflows half precision"
            fields["fp32"] = gr.Checkbox(label=LABELS["model.dtype"], info=hint)

    def _lay_out_review(self) -> None:
        hint = "Trains without the rows that cannot be used. The preview counts them."
        self._fields["skip_bad_rows"] = gr.Checkbox(label=LABELS["data.bad_rows"], info=hint)
        with gr.Row():
            self._preview_button = gr.Button("Preview", min_width=110)
            self._start_button = gr.Button("Start", variant="primary", min_width=110)
        first = {"message": message(_NOT_REVIEWED, self._policy), "findings": "", "examples": ""}
        self._panels = [gr.HTML(html, elem_id=name, css_template=_STYLE) for name, html in first.items()]

    def bind_events(self, show_run: Callable[[str], Updates], run_outputs: list[gr.Component]) -> None:
        fields, quiet = self._fields, {"show_progress": "hidden"}

        def start(values: Updates) -> Iterator[Updates]:
            """Starts only what has been shown. Anything else is reviewed, and takes another press."""
            form, review = self._form(values), values[self._review]
            if not (review and review.has_passed and review.is_of(form, self._policy)):
                yield from self._preview(values)
                return
            try:
                name = self._processes.start(spec_tree(form, self._policy, keep_upload=True))
            except OrchestratorError as error:
                yield {self._review: replace(review, message=message(str(error), self._policy, "problem"))}
            else:
                yield {self._review: None} | show_run(name)

        self._data.bind_events()
        search, searched = fields["search"], [fields["rank"], fields["alpha"], fields["learning_rate"]]
        search.change(lambda on: [gr.update(interactive=not on)] * len(searched), search, searched, **quiet)
        inputs = {*fields.values(), *self._data.columns.values(), self._review}
        # A press may come before a file that was just named has been read, so each waits for that.
        previewing, starting = (
            self._data.read_on([b.click]) for b in (self._preview_button, self._start_button)
        )
        serial: dict[str, Any] = {"concurrency_id": "review", **quiet}  # a check may use every core
        previewing.then(self._preview, inputs, [self._review], trigger_mode="always_last", **serial)
        starting.then(start, inputs, [self._review, *run_outputs], **serial)
        # Only this event writes the panels, and its last call has the last inputs. So a review that ends
        # after they have changed is never left showing.
        changes, shown = [field.change for field in inputs], [*self._panels, self._start_button]
        gr.on(changes, self._show_review, inputs, shown, trigger_mode="always_last", **quiet)
        sections = [self._data.other_columns, self._template_section, self._limits_section]
        self._review.change(
            partial(_open_named, sections), self._review, sections, trigger_mode="always_last", **quiet
        )

    def _preview(self, values: Updates) -> Iterator[Updates]:
        for review in review_steps(self._form(values), self._policy, self._closing):
            yield {self._review: review}

    def _show_review(self, values: Updates) -> tuple[Any, ...]:
        review: Review | None = values[self._review]
        button = gr.update(interactive=not review or review.is_done)
        if review and review.is_of(self._form(values), self._policy):
            return review.message, review.findings, review.examples, button
        return message(_STALE if review else _NOT_REVIEWED, self._policy), "", "", button

    def _form(self, values: Updates) -> Form:
        columns = {role: values[field] for role, field in self._data.columns.items()}
        return Form(columns=columns, **{name: values[field] for name, field in self._fields.items()})


def _open_named(sections: list[gr.Accordion], review: Review | None) -> list[Any]:
    """Opens each section that has a control which the review's advice names."""
    advice = review.message + review.findings if review else ""
    named = tuple(label for label in LABELS.values() if f"“{label}”" in advice)
    has_named = (any(label.startswith(named) for label in _labels_in(section)) for section in sections)
    return [gr.update(open=True) if is_named else gr.skip() for is_named in has_named]


def _labels_in(block: Any) -> Iterator[str]:
    for child in getattr(block, "children", ()):
        yield getattr(child, "label", None) or ""
        yield from _labels_in(child)


def _whole_number(key: str, value: int, unit: str = "") -> gr.Number:
    return gr.Number(value, label=LABELS[key] + unit, precision=0, min_width=180 if unit else 110)


def _number_or_auto(key: str, unit: str = "") -> gr.Textbox:
    return gr.Textbox(AUTO, label=LABELS[key] + unit, min_width=180 if unit else 110)
