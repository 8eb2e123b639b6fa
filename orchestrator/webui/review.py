"""What the page shows before a run starts: some examples, and `check`'s findings and cost."""

import base64
import re
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from orchestrator import text
from orchestrator.dataprep.sources import resolve_run_sources
from orchestrator.preflight import Check
from orchestrator.preflight.preview import PreviewExample, preview
from orchestrator.reporting.formatting import load_template
from orchestrator.reporting.leaderboard import data_line
from orchestrator.specs import load_spec
from orchestrator.webui import panels
from orchestrator.webui.form import Form, spec_tree
from orchestrator.webui.messages import page_message
from orchestrator.webui.model_lock import MODEL_LOCK
from orchestrator.webui.path_policy import PathPolicy
from workers.data.example import ImageFile
from workers.data.images.decode import decode, image_bytes
from workers.data.sources import Source
from workers.errors import InputError, OrchestratorError
from workers.spec import Spec

_MACROS: Any = load_template("review.html", __package__).module
_EXAMPLES = 3
_THUMBNAIL = (320, 160)
_POLL_SECONDS = 1
_CHECKING = "Checking every row"
_UNEXPECTED = "The check failed unexpectedly. The cause is in the server's log."


@dataclass(frozen=True)
class Review:
    """The HTML of the panels, which holds for these inputs only."""

    form: Form = field(hash=False)  # Gradio hashes a state to see that it has changed
    version: object  # of the data file
    message: str = ""
    findings: str = ""
    examples: str = ""
    is_done: bool = False
    has_passed: bool = False

    def is_of(self, form: Form, policy: PathPolicy) -> bool:
        return form == self.form and file_version(policy, form.upload, form.path) == self.version


def file_version(policy: PathPolicy, upload: str | None, path: str) -> object:
    """Returns a value that changes when the data file is saved again."""
    try:
        status = policy.data_file(upload, path).stat()
    except InputError:
        return None
    return status.st_size, status.st_mtime_ns


def review_steps(form: Form, policy: PathPolicy, closing: threading.Event) -> Iterator[Review]:
    """Yields the review as it grows: the examples come at once, and the check may take minutes."""
    review = Review(form, file_version(policy, form.upload, form.path), message("Reading the data…", policy))
    yield review
    try:
        spec, sources = resolve_run_sources(load_spec(spec_tree(form, policy)))
        review = replace(review, examples=_examples(spec, sources, policy))
        check = yield from _checking(review, spec, sources, policy, closing)
    except OrchestratorError as error:
        yield replace(review, message=message(str(error), policy, "problem"), is_done=True)
        return
    except Exception:
        yield replace(review, message=message(_UNEXPECTED, policy, "problem"), is_done=True)
        raise
    if check.error:
        verdict = message(check.error, policy, "problem")
    else:
        warnings = f", with {text.counted(len(check.problems), 'warning')}" if check.problems else ""
        verdict = message(f"Ready{warnings}. To train as shown here, press “Start”.", policy, "ready")
    findings = _findings(check, spec, policy)
    yield replace(review, message=verdict, findings=findings, is_done=True, has_passed=not check.error)


def _checking(
    review: Review, spec: Spec, sources: list[Source], policy: PathPolicy, closing: threading.Event
) -> Generator[Review, None, Check]:
    """Checks in a thread, and yields its progress.

    If the visitor leaves or the page is closing, it ends at its next report.
    """
    stages = ["Waiting for the page's other work with a model" if MODEL_LOCK.locked() else _CHECKING]
    abandoned, thread = threading.Event(), ThreadPoolExecutor(1)

    def report(stage: str) -> None:
        if abandoned.is_set() or closing.is_set():
            raise CancelledError
        stages.append(stage)

    def check() -> Check:
        from orchestrator.preflight.assemble import assemble  # which takes seconds to import

        with MODEL_LOCK:
            report(_CHECKING)
            return assemble(spec, sources, {}, report)

    outcome = thread.submit(check)
    try:
        while not outcome.done():
            yield replace(review, message=message(f"{stages[-1]}…", policy))
            wait([outcome], _POLL_SECONDS)
    finally:
        abandoned.set()
        thread.shutdown(wait=False)  # Gradio closes a generator on the loop that serves every visitor
    return outcome.result()


def message(words: str, policy: PathPolicy, kind: str = "note") -> str:
    return panels.message(_reworded(words, policy), kind)


def _reworded(words: str, policy: PathPolicy) -> str:
    """An upload goes by its own name, without the folder that the server keeps it in."""
    return re.sub(re.escape(str(policy.transfers)) + r"/\w+/", "", page_message(words))


def _examples(spec: Spec, sources: list[Source], policy: PathPolicy) -> str:
    try:  # bad rows are for the check to report, with the count of all of them
        items = list(preview(spec.with_params({"data.bad_rows": "skip"}), sources, _EXAMPLES))
    except InputError:  # none is left, and the first one's own error has its fix
        list(preview(spec, sources, _EXAMPLES))
        raise
    shown = [(item, list(map(_thumbnail, item.images))) for item in items if isinstance(item, PreviewExample)]
    note = _reworded(spec.task_definition.preview_note or "", policy)
    return str(_MACROS.examples(shown, spec.dataset_type, note))


def _thumbnail(image: ImageFile) -> str:
    decoded = decode(image.read())
    decoded.thumbnail(_THUMBNAIL)
    return base64.b64encode(image_bytes(decoded)).decode()


def _findings(check: Check, spec: Spec, policy: PathPolicy) -> str:
    reworded = partial(_reworded, policy=policy)
    rows = "Rows, without those that cannot be used" if check.error else "Rows"
    sections = {
        rows: map(reworded, _row_lines(check, spec)),
        f"Estimated cost, on {check.estimate.device}": _cost_lines(check, spec),
    }
    return str(_MACROS.findings([reworded(problem.message) for problem in check.problems], sections))


def _row_lines(check: Check, spec: Spec) -> Iterator[str]:
    yield data_line(check.data)
    for drop in check.drops:
        places = ", ".join([*drop.places, "…"] if drop.rows > len(drop.places) else drop.places)
        which = f"{drop.rows:,} rows ({places}). The first is" if drop.rows > 1 else "1 row,"
        yield f"Dropped {which} {drop.first}."
    if check.data.truncated:
        yield f"Cut {text.counted(check.data.truncated, 'row')} to the length limit."
    if not spec.dataset_type.joins_documents:
        lengths = check.lengths
        typical = f"A typical row has {text.counted(lengths.median, 'token')}"
        limit = "The limit is" if lengths.limit == spec.data.max_length else "The model can take"
        yield f"{typical}, and the longest {lengths.longest:,}. {limit} {lengths.limit:,}."
    yield from check.notes


def _cost_lines(check: Check, spec: Spec) -> Iterator[str]:
    plan, estimate = check.plan, check.estimate
    if estimate.total_seconds:
        time = " to ".join(dict.fromkeys(text.duration(max(1, end)) for end in estimate.total_seconds))
        answers = "the answers that the model tries" if spec.objective.rewards else "sample answers"
        yield f"Time: about {time}, not counting start-up and {answers}."
    steps = " to ".join(f"{end:,}" for end in dict.fromkeys(plan.total_steps))
    yield f"Steps: {steps}{f', over at most {plan.trials} trials' if plan.trials > 1 else ''}."
    gpus = f" on each of {estimate.workers} workers" if estimate.workers > 1 else ""
    yield f"Memory: {text.size(estimate.memory_bytes)}{gpus}. Disk: up to {text.size(estimate.disk_bytes)}."
    if estimate.uncalibrated:
        yield "No run on a GPU has confirmed these estimates."
