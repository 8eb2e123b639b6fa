"""Work that loads a model in the server: one at a time, and with its progress if it is long."""

import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gradio as gr

from orchestrator.inference import open_model
from orchestrator.reporting.progress import Watcher
from orchestrator.webui import panels
from orchestrator.webui.model_lock import MODEL_LOCK
from orchestrator.webui.panels import Updates
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_messages import run_message
from workers.data.images.decode import IMAGE_GUARD
from workers.errors import OrchestratorError

Outcome = tuple[str, Path]  # HTML, and a file to download

_POLL_SECONDS = 0.5


class ModelMemory:
    """Has room for one model. The one that answered the last prompt stays until other work needs the room."""

    def __init__(self) -> None:
        self.model = lru_cache(maxsize=1)(lambda path, steps: open_model(path))
        self.closing = threading.Event()

    @contextmanager
    def emptied(self) -> Iterator[None]:
        with MODEL_LOCK:
            self.model.cache_clear()
            yield

    def close(self) -> None:
        """Stops long work, and waits for any work: a thread that is in PyTorch at exit aborts the process."""
        self.closing.set()
        if MODEL_LOCK.locked():
            print("Waiting for the page's work with a model to end.", file=sys.stderr)
        with MODEL_LOCK:
            self.model.cache_clear()


class _Stopped(BaseException):
    """Like Ctrl-C, it passes the handlers of errors."""


@dataclass
class _Task:
    closing: threading.Event
    stage: str = "Waiting for the page's other work with a model"
    must_stop: bool = False
    outcome: Future[Outcome] = field(default_factory=Future)

    def on_stage(self, stage: str) -> None:
        if self.must_stop or self.closing.is_set():
            raise _Stopped
        self.stage = stage


class LongWork:
    """A button that starts the work, with its progress, a way to stop it, its result and its file."""

    def __init__(
        self, label: str, name: str, file_label: str, policy: PathPolicy, memory: ModelMemory
    ) -> None:
        self._label, self._policy, self._memory = label, policy, memory
        self._task = gr.State()
        self._start, self._stop = gr.Button(label, variant="primary"), gr.Button("Stop", visible=False)
        self.file = gr.File(label=file_label, visible=False, interactive=False, elem_id=f"{name}-file")
        self.result = gr.HTML(elem_id=name)

    def bind(self, prepare: Callable[..., Callable[[], Outcome]], inputs: list[Any]) -> None:
        """`prepare` checks the inputs at once, and returns the work."""

        def follow(*values: Any) -> Iterator[Updates]:
            task, file = _Task(self._memory.closing), gr.update(value=None, visible=False)
            try:
                work = prepare(*values)
                threading.Thread(target=self._do, args=(work, task), daemon=True).start()
                yield self._buttons(is_working=True) | {self._task: task, self.file: file}
                while wait([task.outcome], _POLL_SECONDS).not_done:
                    yield {self.result: panels.progress("Stopping" if task.must_stop else task.stage)}
                html, path = task.outcome.result()
                file = gr.update(value=self._offered(path), visible=True)
            except _Stopped:
                html = panels.message(f"Stopped. To go on, press “{self._label}” again.")
            except OrchestratorError as error:
                html = panels.message(run_message(str(error), self._policy, self._label), "problem")
            except Exception:
                yield self._buttons(is_working=False) | {self.result: ""}
                raise
            finally:
                task.must_stop = True  # as when the visitor has left
            yield self._buttons(is_working=False) | {self.result: html, self.file: file}

        options: dict[str, Any] = {"show_progress": "hidden", "concurrency_limit": None}
        outputs = [self._start, self._stop, self._task, self.result, self.file]
        self._start.click(follow, inputs, outputs, **options)
        self._stop.click(lambda task: setattr(task, "must_stop", True), self._task, **options)

    def _buttons(self, is_working: bool) -> Updates:
        return {self._start: gr.update(visible=not is_working), self._stop: gr.update(visible=is_working)}

    def _do(self, work: Callable[[], Outcome], task: _Task) -> None:
        IMAGE_GUARD.set(partial(self._policy.check_image, place="A row cannot be read"))  # for this thread
        try:
            with self._memory.emptied(), Watcher(task.on_stage) as progress:
                progress.stage("Loading the model")
                task.outcome.set_result(work())
        except BaseException as error:
            task.outcome.set_exception(error)

    def _offered(self, file: Path) -> str:
        """Moves a file to the one folder that the page serves."""
        return str(shutil.move(file, tempfile.mkdtemp(dir=self._policy.transfers)))
