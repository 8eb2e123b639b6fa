"""The tab that follows a run, and uses what it made."""

import shutil
import tempfile
import uuid
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import gradio as gr
from huggingface_hub import get_token

from orchestrator.hub.pushing import push
from orchestrator.inference import export
from orchestrator.webui import panels, run_log
from orchestrator.webui.batch_panel import BatchPanel
from orchestrator.webui.compare_panel import ComparePanel
from orchestrator.webui.model_lock import MODEL_LOCK
from orchestrator.webui.model_work import ModelMemory
from orchestrator.webui.panels import Updates
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_messages import RESUME, run_message
from orchestrator.webui.run_processes import PageRun, RunProcesses
from workers.errors import InputError, OrchestratorError, first_line

_POLL_SECONDS = 2
_NO_LOG = "A command started this run, so its log went to that terminal."


class RunsTab:
    def __init__(self, policy: PathPolicy, processes: RunProcesses, memory: ModelMemory) -> None:
        self._policy, self._processes = policy, processes
        self._memory, self._reword = memory, partial(run_message, policy=policy)
        self._shown = gr.State({})  # what this tab shows, so that only what has changed is sent
        self._refresh_request = gr.State()  # a new value refreshes the tab before the timer does
        with gr.Row(elem_classes="beside"):
            self._choice = gr.Dropdown([], label="Run", interactive=True, allow_custom_value=True, scale=4)
            self._cancel = gr.Button("Cancel", variant="stop", visible=False)
            self._resume = gr.Button(RESUME, variant="primary", visible=False)
        self._message = gr.HTML()
        self._status, self._curves = gr.HTML(elem_id="status"), gr.HTML()
        with gr.Column(visible=False) as self._model_panel:
            self._lay_out_model_panel()
        with gr.Row(visible=False) as texts:
            box: dict[str, Any] = {"lines": 12, "max_lines": 12, "min_width": 300, "buttons": ["copy"]}
            box |= {"interactive": False, "autoscroll": False}
            self._log = gr.Textbox(label="Log", info="What the run printed", elem_id="log", scale=3, **box)
            hint = "Its settings, for the command line"
            self._spec = gr.Textbox(label="Spec", info=hint, elem_id="spec", scale=2, **box)
        self._optional = [self._cancel, self._resume, self._model_panel, self._images, texts]
        self._per_run = [self._message, self._base, self._tuned, self._generated, self._exported]
        self._per_run += [self._batch.work.result, self._comparison.work.result]
        self._files = [self._file, self._batch.work.file, self._comparison.work.file]
        self.outputs = [self._choice, self._refresh_request, *self._per_run, *self._files]

    def _lay_out_model_panel(self) -> None:
        gr.HTML("<h3>Try the tuned model</h3>")
        with gr.Row(elem_classes="beside"):
            self._prompt = gr.Textbox(label="Prompt", scale=4, min_width=300)
            self._compare = gr.Button("Compare answers", variant="primary")
        label = "Images for the prompt"
        self._images = gr.File(label=label, file_count="multiple", height=130, elem_id="images")
        self._generated = gr.HTML()
        with gr.Row():
            self._base = gr.Textbox(label="Base answer", lines=2, min_width=300, interactive=False)
            self._tuned = gr.Textbox(label="Tuned answer", lines=2, min_width=300, interactive=False)
        with gr.Accordion("See its mistakes", open=False):
            self._mistakes = gr.HTML(elem_id="mistakes")
        with gr.Accordion("Answer a whole file", open=False):
            self._batch = BatchPanel(self._policy, self._processes, self._memory)
        with gr.Accordion("Compare with another run", open=False):
            self._comparison = ComparePanel(self._policy, self._processes, self._memory)
        gr.HTML("<h3>Take the tuned model</h3>")
        with gr.Row():
            with gr.Column():
                self._download = gr.Button("Prepare a download")
                self._file = gr.File(label="Download", visible=False, interactive=False, elem_id="download")
            with gr.Column(), gr.Accordion("Push to the Hugging Face Hub", open=False):
                self._repo = gr.Textbox(label="Repository", placeholder="owner/name", max_lines=1)
                self._token = gr.Textbox(label="Token", type="password", info="By default, the server's")
                self._public = gr.Checkbox(label="Public")
                self._merge = gr.Checkbox(label="Merge into the base model")
                self._push = gr.Button("Push")
        self._exported = gr.HTML(elem_id="exported")

    def bind_events(self) -> None:
        choice, quiet = self._choice, {"show_progress": "hidden"}
        # Only this event writes the live panels, and the browser runs it one call at a time. With a second
        # writer, the browser could apply updates in another order than `_shown` records, and stay wrong.
        due = [gr.Timer(_POLL_SECONDS).tick, self._refresh_request.change]
        live = [choice, self._shown, self._status, self._log, self._spec, self._curves, *self._optional]
        live += [self._mistakes, self._comparison.other]
        gr.on(due, self._refresh, [choice, self._shown], live, trigger_mode="always_last", **quiet)
        choice.input(self.show, choice, self.outputs, **quiet)
        cancel = self._showing_errors(self._message, self._on_cancel, self._cancel)
        self._cancel.click(cancel, choice, self.outputs, concurrency_limit=None, **quiet)
        resume = self._showing_errors(self._message, self._on_resume, self._resume)
        self._resume.click(resume, choice, self.outputs, **quiet)
        serial = {"concurrency_id": "model", "concurrency_limit": 1}
        triggers = [self._compare.click, self._prompt.submit]
        compare = self._showing_errors(self._generated, self._on_compare, self._compare)
        inputs, answers = [choice, self._prompt, self._images], [self._base, self._tuned]
        gr.on(triggers, compare, inputs, [self._generated, *answers], show_progress_on=answers, **serial)
        exported = [self._exported, self._file]
        download = self._showing_errors(self._exported, self._on_download, self._download)
        self._download.click(download, choice, exported, **serial)
        pushing = [choice, self._repo, self._token, self._public, self._merge]
        self._push.click(
            self._showing_errors(self._exported, self._on_push, self._push), pushing, exported, **serial
        )
        self._batch.bind_events(choice)
        self._comparison.bind_events(choice)

    def show(self, name: str | None) -> Updates:
        """Selects a run, and clears what belonged to the last one."""
        cleared = dict.fromkeys(self._per_run, "") | {
            file: gr.update(value=None, visible=False) for file in self._files
        }
        choice = gr.update(choices=self._processes.names(), value=name)
        return cleared | {self._choice: choice, self._refresh_request: uuid.uuid4().hex}

    def _refresh(self, name: str | None, shown: dict[str, Any]) -> Updates:
        if name != shown.get("name"):
            shown = {}
        names = self._processes.names()
        try:
            current = self._processes.read(name)
            status = panels.status(current, self._reword)
            curves = panels.curves(current) if status != shown.get("status") else ""
        except (OrchestratorError, OSError, LookupError, ValueError) as error:
            current, curves = PageRun("", "", None, "", "", can_resume=False), ""
            damage = f"{name} is damaged ({first_line(error)}). Restore its folder, or start a new run."
            text = str(error) if isinstance(error, OrchestratorError) else damage
            status = panels.message(text if names else "There are no runs yet. Start one under “New run”.")
        # A new order alone is not sent, since it would move the runs in a list that is open.
        now: dict[str, Any] = {"name": name, "names": sorted(names), "status": status}
        now |= {"log": current.log if current.is_the_pages else _NO_LOG, "spec": current.spec}
        best = current.run.best if current.run and current.weights else None
        now["winner"] = best and (best.id, best.steps)
        now["visible"] = (
            current.can_cancel,
            current.can_resume,
            bool(current.weights),
            current.takes_images,
            bool(current.spec),
        )
        changed = {key for key in now if now[key] != shown.get(key)}
        updates: Updates = {self._shown: now}
        if "spec" in changed:
            updates[self._spec] = current.spec
        if "log" in changed:
            updates[self._log] = run_log.reworded(now["log"], self._reword)
        if "names" in changed:
            updates[self._choice] = gr.update(choices=names)
            others = [other for other in names if other != name]
            updates[self._comparison.other] = gr.update(choices=others) | ({} if shown else {"value": None})
        if "winner" in changed and best:
            updates[self._mistakes] = self._mistakes_of(current)
        if "status" in changed:
            updates |= {self._status: status, self._curves: curves}
        if "visible" in changed:
            for component, is_visible in zip(self._optional, now["visible"], strict=True):
                updates[component] = gr.update(visible=is_visible)
        return updates

    def _mistakes_of(self, page_run: PageRun) -> str:
        assert page_run.run
        try:
            return panels.mistakes(page_run.run)
        except (OrchestratorError, OSError) as error:
            return panels.message(self._reword(f"The scores of its rows cannot be read: {error}"))

    def _on_cancel(self, name: str | None) -> Updates:
        self._processes.cancel(name)
        return {}

    def _on_resume(self, name: str | None) -> Updates:
        self._processes.resume(name)
        return self.show(name)

    def _on_compare(self, name: str | None, prompt: str, uploads: list[str] | None) -> Updates:
        best = self._processes.trained(name).best
        assert best
        takes_images = self._processes.read(name).takes_images
        images = [self._policy.upload(file) for file in uploads or [] if takes_images]
        if not (images or (prompt or "").strip()):
            raise InputError("The prompt is empty. Type one.")
        with MODEL_LOCK:
            ask = partial(self._memory.model(best.path, best.steps).generate, prompt or "", images=images)
            return {self._base: ask(base=True), self._tuned: ask()}

    def _on_download(self, name: str | None) -> Updates:
        run = self._processes.trained(name)
        folder = Path(tempfile.mkdtemp(dir=self._policy.transfers))
        with self._memory.emptied(), tempfile.TemporaryDirectory(dir=self._policy.home) as scratch:
            export(run, Path(scratch, run.name))
            archive = shutil.make_archive(str(folder / run.name), "zip", scratch)
        return {self._file: gr.update(value=archive, visible=True)}

    def _on_push(self, name: str | None, repo: str, token: str, public: bool, merge: bool) -> Updates:
        if not ((token or "").strip() or get_token()):
            raise InputError("Pushing needs a Hugging Face token with write access. Paste one under “Token”.")
        run = self._processes.trained(name)
        with self._memory.emptied():
            url = push(run, (repo or "").strip(), private=not public, merge=merge, token=token)
        return {self._exported: panels.message(f"Pushed to {url}")}

    def _showing_errors(
        self, panel: gr.HTML, action: Callable[..., Updates], button: gr.Button
    ) -> Callable[..., Updates]:
        """Wraps the handler of a button so that its error appears in this panel."""

        @wraps(action)
        def guarded(*values: Any) -> Updates:
            try:
                return {panel: ""} | action(*values)
            except OrchestratorError as error:
                return {panel: panels.message(self._reword(str(error), again=button.value), "problem")}

        return guarded
