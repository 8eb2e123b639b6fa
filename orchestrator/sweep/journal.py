"""The record of a run's decisions and results: a file per event, written before the event is acted on."""

import threading
from dataclasses import dataclass, field, replace
from typing import Any

from workers.protocol import StepRecord, kept_record
from workers.spec import Params
from workers.storage import Folder

FORMAT = 1


@dataclass(frozen=True)
class TrialState:
    id: str
    params: Params
    status: str = "running"
    history: list[StepRecord] = field(default_factory=list)
    error: str | None = None

    def score(self, select: str) -> float | None:
        kept = kept_record(self.history, select)
        return kept["eval_loss"] if kept else None

    def kept_step(self, select: str) -> int | None:
        """The step whose weights the trial keeps. Without evaluation, that is the last of a whole trial."""
        if kept := kept_record(self.history, select):
            return int(kept["step"])
        return len(self.history) if self.status == "finished" else None


class Journal:
    """Its attributes are replaced and never changed, so other threads may read them at any time."""

    def __init__(self, run: Folder) -> None:
        self._folder = run / "journal"
        self._lock = threading.Lock()
        self._length = 0
        self.baseline: dict[str, Any] | None = None
        self.trials: dict[str, TrialState] = {}
        self.reports: list[tuple[str, int]] = []  # (trial, steps done), in the order they arrived
        self.answers: dict[str | None, list[dict[str, str]]] = {}  # by trial; None is the starting model
        for name in self._folder.names():
            if name.removesuffix(".json").isdigit():
                self._apply(self._folder.read_json(name, FORMAT))
                self._length = int(name.removesuffix(".json"))

    def record_baseline(self, eval_loss: float | None) -> None:
        self._record("baseline", eval_loss=eval_loss)

    def record_suggestion(self, params: Params) -> TrialState:
        trial = f"t{len(self.trials) + 1:03d}"
        self._record("suggested", trial=trial, params=params)
        return self.trials[trial]

    def record_report(self, state: TrialState) -> None:
        """A segment's steps and the decision that follows from them, as one event."""
        steps = state.history[len(self.trials[state.id].history) :]
        self._record("reported", trial=state.id, steps=steps, status=state.status, error=state.error)

    def record_retry(self, trial: str) -> None:
        self._record("reported", trial=trial, steps=[], status="running", error=None)

    def record_answers(self, trial: str | None, samples: list[dict[str, str]]) -> None:
        self._record("answered", trial=trial, samples=samples)

    def _record(self, kind: str, **values: Any) -> None:
        event = {"format": FORMAT, "event": kind, **values}
        with self._lock:
            self._folder.write_json(f"{self._length + 1:08d}.json", event)
            self._length += 1
            self._apply(event)

    def _apply(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "baseline":
                self.baseline = {"eval_loss": event["eval_loss"]}
            case "suggested":
                self.trials = self.trials | {event["trial"]: TrialState(event["trial"], event["params"])}
            case "reported":
                state = self.trials[event["trial"]]
                history = state.history + event["steps"]
                state = replace(state, history=history, status=event["status"], error=event["error"])
                self.trials = self.trials | {state.id: state}
                if event["steps"]:
                    self.reports = [*self.reports, (state.id, len(history))]
            case "answered":
                self.answers = self.answers | {event["trial"]: event["samples"]}
