"""The part of the Runs tab that says which of two runs is better."""

import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gradio as gr

from orchestrator.inference.comparison import compare_runs
from orchestrator.results import Run
from orchestrator.webui import panels
from orchestrator.webui.model_work import LongWork, ModelMemory, Outcome
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_messages import LABELS, run_message
from orchestrator.webui.run_processes import RunProcesses
from workers.errors import InputError

_START, _OTHER = "Compare the runs", "Other run"


class ComparePanel:
    def __init__(self, policy: PathPolicy, processes: RunProcesses, memory: ModelMemory) -> None:
        self._policy, self._processes = policy, processes
        self.other = gr.Dropdown([], label=_OTHER, interactive=True, allow_custom_value=True)
        text = "Both are scored on their held-out rows, or on a file of prompts and answers that you upload."
        gr.HTML(panels.legend(f"{text} Rows that either was trained on are left out."))
        self._upload = gr.File(label=LABELS["--data"], height=150, elem_id="compared-rows")
        self.work = LongWork(_START, "comparison", "Every compared row", policy, memory)

    def bind_events(self, choice: gr.Dropdown) -> None:
        self.work.bind(self._prepare, [choice, self.other, self._upload])
        changed = [self.other.input, self._upload.upload, self._upload.clear]
        outputs = [self.work.result, self.work.file]
        gr.on(changed, lambda: ("", gr.update(visible=False)), None, outputs, show_progress="hidden")

    def _prepare(self, name: str | None, other: str | None, upload: str | None) -> Callable[[], Outcome]:
        if not other or other == name:
            raise InputError(f"That takes a second run. Choose one under “{_OTHER}”, or train another first.")
        data = self._policy.data_file(upload, None) if upload else None
        return partial(self._compare, self._processes.trained(name), self._processes.trained(other), data)

    def _compare(self, a: Run, b: Run, data: Path | None) -> Outcome:
        target = self._policy.transfers / uuid.uuid4().hex / f"{a.name}-and-{b.name}.csv"
        found = compare_runs(a, b, data=data, output=target)
        reword = partial(run_message, policy=self._policy, again=_START)
        return panels.comparison(found, a.name, b.name, reword), target
