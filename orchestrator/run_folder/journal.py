"""The record of a run's decisions and results: a file per event, written before the event is acted on."""

import threading
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from workers.contract.plan import Plan
from workers.contract.protocol import StepRecord, kept_record
from workers.contract.schedule import Schedule
from workers.sections import Params
from workers.spec import Spec
from workers.storage import Folder

FORMAT = 2
_REPORTED_FIELDS = ("status", "error", "parameters", "cut_short", "lost")


@dataclass(frozen=True)
class TrialState:
    id: str
    params: Params
    status: str = "running"
    history: list[StepRecord] = field(default_factory=list)
    error: str | None = None
    parameters: int | None = None  # in its published weights
    cut_short: bool = False  # stopped or shortened by the time budget, and not for its score
    schedule: Schedule | None = None  # None in format 1, whose specs fix it
    pause_at: int | None = None  # the step at which it is to be set aside
    lost: list[int] = field(default_factory=list)  # steps that it would keep, but whose weights are gone
    published: "TrialState | None" = field(default=None, compare=False, repr=False)  # as it last ended well

    def schedule_in(self, job: Plan) -> Schedule:
        return self.schedule or job.for_trial(self.params).schedule()

    def scores(self, spec: Spec) -> dict[str, float]:
        """Returns the scores of the evaluation that the trial keeps; empty before the first."""
        kept, names = self._kept(spec) or {}, [*spec.score_names, *spec.set_losses]
        return {name: kept[name] for name in names if name in kept}

    def cost(self, spec: Spec) -> float | None:
        """Returns the trial's score on the sweep's metric, signed so that lower is better."""
        scores = self.scores(spec)
        return spec.goal.cost(scores)[0] if scores else None

    def kept_step(self, spec: Spec) -> int | None:
        """Returns the step whose weights the trial keeps: without evaluation, a finished trial's last."""
        if kept := self._kept(spec):
            return int(kept["step"])
        return len(self.history) if self.status == "finished" else None

    def _kept(self, spec: Spec) -> StepRecord | None:
        return kept_record([record for record in self.history if record["step"] not in self.lost], spec)


def trial_id(index: int) -> str:
    return f"t{index + 1:03d}"


class Journal:
    """The state that a run's events add up to. Attributes are replaced, so any thread may read them."""

    def __init__(self, run: Folder) -> None:
        self._folder = run / "journal"
        self._lock = threading.Lock()
        self._length = 0
        self.baseline: dict[str, Any] | None = None  # the starting model's scores
        self.base: dict[str, Any] | None = None  # those of the model beneath a starting adapter
        self.trials: dict[str, TrialState] = {}
        self.reports: list[tuple[str, int]] = []  # (trial, steps done), in the order they arrived
        self.changes: list[TrialState] = []  # each state that a trial has had, oldest first; only appended to
        self.samples: dict[str | None, list[dict[str, str]]] = {}  # by trial; None is before training
        for name in self._folder.names():
            if name.removesuffix(".json").isdigit():
                self._apply(self._folder.read_json(name, FORMAT))
                self._length = int(name.removesuffix(".json"))

    def __len__(self) -> int:
        return self._length

    def record_baseline(self, scores: dict[str, float | None]) -> None:
        self._record("baseline", scores=scores)

    def record_base(self, scores: dict[str, float | None]) -> None:
        self._record("base", scores=scores)

    def record_suggestion(
        self, params: Params, schedule: Schedule | None = None, pause_at: int | None = None
    ) -> TrialState:
        trial = trial_id(len(self.trials))
        course = {"schedule": schedule and asdict(schedule), "pause_at": pause_at}
        self._record("suggested", trial=trial, params=params, **course)
        return self.trials[trial]

    def record_report(self, state: TrialState) -> None:
        """Records a segment's steps and the decision that follows from them, as one event."""
        steps = state.history[len(self.trials[state.id].history) :]
        fields = {name: getattr(state, name) for name in _REPORTED_FIELDS}
        self._record("reported", trial=state.id, steps=steps, **fields, **self._new_schedule(state))

    def record_reopening(self, state: TrialState) -> TrialState:
        """Records that an ended trial is to go on, as `state` says."""
        course = {"pause_at": state.pause_at, "cut_short": state.cut_short} | self._new_schedule(state)
        self._record("reopened", trial=state.id, **course)
        return self.trials[state.id]

    def _new_schedule(self, state: TrialState) -> dict[str, Any]:
        is_new = state.schedule != self.trials[state.id].schedule
        return {"schedule": asdict(state.schedule)} if is_new and state.schedule else {}

    def record_samples(self, trial: str | None, samples: list[dict[str, str]]) -> None:
        self._record("answered", trial=trial, samples=samples)

    def record_samples_forgotten(self) -> None:
        """Records that the samples are to be generated again, since the spec asks for others."""
        self._record("unanswered")

    def _record(self, kind: str, **values: Any) -> None:
        event = {"format": FORMAT, "event": kind, **values}
        with self._lock:
            self._folder.write_json(f"{self._length + 1:08d}.json", event)
            self._apply(event)
            self._length += 1

    def _apply(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "baseline":
                self.baseline = event["scores"]
            case "base":
                self.base = event["scores"]
            case "suggested":
                self._update(TrialState(event["trial"], event["params"]), event)
            case "reported":
                state = self.trials[event["trial"]]
                self._update(replace(state, history=state.history + event["steps"]), event)
                if event["steps"]:
                    self.reports = [*self.reports, (state.id, len(state.history) + len(event["steps"]))]
            case "reopened":
                state = self.trials[event["trial"]]
                state = replace(state, published=state.published if state.status == "failed" else state)
                self._update(
                    replace(state, status="running", error=None, parameters=None, cut_short=False), event
                )
                self.samples = {trial: rows for trial, rows in self.samples.items() if trial != state.id}
            case "answered":
                self.samples = self.samples | {event["trial"]: event["samples"]}
            case "unanswered":
                self.samples = {}

    def _update(self, state: TrialState, event: dict[str, Any]) -> None:
        """Stores a trial's state, with those of its fields that the event has."""
        fields = {name: event[name] for name in (*_REPORTED_FIELDS, "pause_at") if name in event}
        if event.get("schedule"):
            fields["schedule"] = Schedule(**event["schedule"])
        self.changes.append(changed := replace(state, **fields))
        self.trials = self.trials | {state.id: changed}
