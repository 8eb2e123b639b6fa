"""The tab that follows a run, and uses what it made."""

import shutil
import tempfile
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from pathlib import Path
from typing import Any

import gradio as gr
from huggingface_hub import get_token

from orchestrator.hub.pushing import push
from orchestrator.inference import export, open_model
from orchestrator.results import Run
from orchestrator.webui import panels
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_processes import PageRun, RunProcesses
from workers.errors import InputError, OrchestratorError, first_line

Updates = dict[Any, Any]

_POLL_SECONDS = 2


class Runs:
    def __init__(self, policy: PathPolicy, jobs: RunProcesses) -> None:
        self._access, self._jobs = policy, jobs
        self._model = lru_cache(maxsize=1)(lambda path, steps: open_model(path))
        self._seen = gr.State({})  # what this tab shows, so that only what has changed is sent
        with gr.Row(elem_classes="beside"):
            self._choice = gr.Dropdown([], label="Run", interactive=True, allow_custom_value=True, scale=4)
            self._cancel = gr.Button("Cancel", variant="stop", visible=False)
            self._resume = gr.Button("Resume", visible=False)
        self._said = gr.HTML()
        self._standing, self._curves = gr.HTML(elem_id="standing"), gr.HTML()
        with gr.Column(visible=False) as self._use:
            self._lay_out_use()
        with gr.Row():
            box = {"lines": 10, "max_lines": 10, "interactive": False, "buttons": ["copy"]}
            self._log = gr.Textbox(label="Log", elem_id="log", scale=3, **box)
            self._spec = gr.Textbox(label="Spec", elem_id="spec", scale=2, autoscroll=False, **box)
        self._live = [
            self._standing,
            self._curves,
            self._log,
            self._spec,
            self._cancel,
            self._resume,
            self._use,
            self._images,
        ]
        self._of_one_run = [self._said, self._base, self._tuned, self._file, self._asked, self._taken]
        self.parts = [self._choice, self._seen, *self._live, *self._of_one_run]

    def _lay_out_use(self) -> None:
        with gr.Row(elem_classes="beside"):
            self._prompt = gr.Textbox(label="Prompt", scale=4)
            self._compare = gr.Button("Compare answers", variant="primary")
        self._images = gr.File(
            label="Images for the prompt", file_count="multiple", height=130, elem_id="images"
        )
        self._asked = gr.HTML()
        with gr.Row():
            self._base = gr.Textbox(label="Base answer", lines=2, interactive=False)
            self._tuned = gr.Textbox(label="Tuned answer", lines=2, interactive=False)
        with gr.Row():
            with gr.Column():
                self._pack = gr.Button("Prepare a download")
                self._file = gr.File(label="Download", visible=False, interactive=False, elem_id="download")
            with gr.Column(), gr.Accordion("Push to the Hugging Face Hub", open=False):
                self._repo = gr.Textbox(label="Repository", placeholder="owner/name")
                self._token = gr.Textbox(label="Token", type="password", info="By default, the server's")
                self._public = gr.Checkbox(label="Public")
                self._push = gr.Button("Push")
        self._taken = gr.HTML(elem_id="taken")

    def wire(self) -> None:
        choice, quiet = self._choice, {"show_progress": "hidden"}
        gr.Timer(_POLL_SECONDS).tick(self._refresh, [choice, self._seen], self.parts, **quiet)
        choice.input(self.show, choice, self.parts, **quiet)
        self._cancel.click(
            _telling(self._said, self._stop), choice, self.parts, concurrency_limit=None, **quiet
        )
        self._resume.click(_telling(self._said, self._go_on), choice, self.parts, **quiet)
        # One model is in memory at a time.
        heavy = {"concurrency_id": "model", "concurrency_limit": 1}
        answers = [self._asked, self._base, self._tuned]
        triggers = [self._compare.click, self._prompt.submit]
        gr.on(
            triggers,
            _telling(self._asked, self._answers),
            [choice, self._prompt, self._images],
            answers,
            show_progress_on=answers[1:],
            **heavy,
        )
        self._pack.click(_telling(self._taken, self._archive), choice, [self._taken, self._file], **heavy)
        pushing = [choice, self._repo, self._token, self._public]
        self._push.click(_telling(self._taken, self._upload), pushing, [self._taken, self._file], **heavy)

    def show(self, name: str | None) -> Updates:
        cleared = dict.fromkeys(self._of_one_run, "") | {self._file: gr.update(value=None, visible=False)}
        return (
            cleared
            | self._refresh(name, {})
            | {self._choice: gr.update(choices=self._jobs.names(), value=name)}
        )

    def _refresh(self, name: str | None, seen: dict[str, Any]) -> Updates:
        names = self._jobs.names()
        try:
            job = self._jobs.read(name)
            standing = panels.standing(job)
            curves = panels.curves(job) if standing != seen.get("standing") else ""
        except (OrchestratorError, OSError, LookupError, ValueError) as error:
            job, curves = PageRun("", "", None, "", "", can_resume=False), ""
            damage = f"{name} is damaged, and cannot be shown ({first_line(error)})."
            words = str(error) if isinstance(error, OrchestratorError) else damage
            standing = panels.message(words if names else "There are no runs yet. Start one under New run.")
        now: dict[str, Any] = {"names": names, "standing": standing, "log": job.log, "spec": job.spec}
        now["buttons"] = (job.is_active, job.can_resume, job.has_weights, job.takes_images)
        changed = {key for key in now if now[key] != seen.get(key)}
        updates: Updates = {self._seen: now}
        if "names" in changed:
            updates[self._choice] = gr.update(choices=names)
        if "standing" in changed:
            updates |= {self._standing: standing, self._curves: curves}
        if "buttons" in changed:
            parts = (self._cancel, self._resume, self._use, self._images)
            updates |= {part: gr.update(visible=on) for part, on in zip(parts, now["buttons"], strict=True)}
        return updates | {
            box: now[key] for key, box in (("log", self._log), ("spec", self._spec)) if key in changed
        }

    def _stop(self, name: str | None) -> Updates:
        self._jobs.cancel(name)
        return {}

    def _go_on(self, name: str | None) -> Updates:
        self._jobs.resume(name)
        return self.show(name)

    def _trained(self, name: str | None) -> Run:
        job = self._jobs.read(name)
        if not (job.run and job.has_weights):
            raise InputError(f"{job.name} has no trained weights yet. Let it finish.")
        return job.run

    def _answers(self, name: str | None, prompt: str, uploads: list[str] | None) -> Updates:
        best = self._trained(name).best
        assert best
        images = [self._access.upload(one) for one in uploads or [] if self._jobs.read(name).takes_images]
        if not (images or (prompt or "").strip()):
            raise InputError("The prompt is empty. Type one.")
        model = self._model(best.path, best.steps)
        ask = partial(model.generate, prompt or "", images=images)
        return {self._base: ask(base=True), self._tuned: ask()}

    def _archive(self, name: str | None) -> Updates:
        run = self._trained(name)
        self._model.cache_clear()
        folder = Path(tempfile.mkdtemp(dir=self._access.transfers))
        with tempfile.TemporaryDirectory(dir=self._access.home) as scratch:
            export(run, Path(scratch, run.name))
            archive = shutil.make_archive(str(folder / run.name), "zip", scratch)
        return {self._file: gr.update(value=archive, visible=True)}

    def _upload(self, name: str | None, repo: str, token: str, public: bool) -> Updates:
        if not ((token or "").strip() or get_token()):
            raise InputError("Pushing needs a Hugging Face token with write access. Paste one under Token.")
        url = push(self._trained(name), (repo or "").strip(), private=not public, token=token)
        return {self._taken: panels.message(f"Pushed to {url}")}


def _telling(place: Any, action: Callable[..., Updates]) -> Callable[..., Updates]:
    """The action, with its error shown at this place."""

    @wraps(action)
    def guarded(*values: Any) -> Updates:
        try:
            return {place: ""} | action(*values)
        except OrchestratorError as error:
            return {place: panels.message(str(error), "problem")}

    return guarded
