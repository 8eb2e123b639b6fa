"""The files that MLflow gets when a run has ended: its spec, its sample answers, and each trial's weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.filenames import SPEC
from orchestrator.run_folder.folder import spec_text
from orchestrator.run_folder.result import RunResult, Sample, Trial
from orchestrator.tracking.mlflow_view import SAMPLES
from orchestrator.tracking.sync import PARENT, Mirror, trial_state
from workers.spec import Spec
from workers.storage import Folder, digest, is_folder

_SENT_TAG = "orchestrator.sent"  # names the spec, or the state of the trial, whose files have all arrived
_SAMPLES_TAG = "orchestrator.samples"  # a digest of the table that has arrived
_TABLES_TAG = "mlflow.loggedArtifacts"  # lists the files that the page shows as tables


@dataclass(frozen=True)
class Upload:
    description: str
    send: Callable[[], None]


def missing_uploads(mirror: Mirror, spec: Spec, run: RunResult) -> list[Upload]:
    """Lists what MLflow lacks. An interrupted run keeps its weights back, since its trials can go on."""
    uploads = []
    text = spec_text(spec)
    if mirror.tags(PARENT).get(_SENT_TAG) != digest(text):
        uploads.append(Upload(SPEC, partial(_send_spec, mirror, text)))
    if run.status == "interrupted":
        return uploads
    table = _table(run.samples)
    if run.samples and mirror.tags(PARENT).get(_SAMPLES_TAG) != digest(table):
        uploads.append(Upload(SAMPLES, partial(_send_samples, mirror, table)))
    for trial in run.ranked():
        if trial.path and mirror.tags(trial.id).get(_SENT_TAG) != trial_state(trial):
            uploads.append(Upload(f"the weights of {trial.id}", partial(_send_weights, mirror, trial)))
    return uploads


def _send_spec(mirror: Mirror, text: str) -> None:
    mirror.client.log_text(mirror.ids[PARENT], text, SPEC)
    mirror.set_tags(PARENT, {_SENT_TAG: digest(text)})


def _table(samples: list[Sample]) -> str:
    """Returns what `log_table` would write. That call adds to an earlier table, and cannot replace it."""
    columns = ["prompt", "reference", "before", "after"]
    if any(sample.earlier_messages for sample in samples):
        columns.insert(0, "earlier_messages")
    data = [[getattr(sample, name) for name in columns] for sample in samples]
    return json.dumps({"columns": columns, "data": data})


def _send_samples(mirror: Mirror, table: str) -> None:
    mirror.client.log_text(mirror.ids[PARENT], table, SAMPLES)
    listed = json.loads(mirror.tags(PARENT).get(_TABLES_TAG, "[]"))
    listed = [entry for entry in listed if entry["path"] != SAMPLES] + [{"path": SAMPLES, "type": "table"}]
    mirror.set_tags(PARENT, {_TABLES_TAG: json.dumps(listed), _SAMPLES_TAG: digest(table)})


def _send_weights(mirror: Mirror, trial: Trial) -> None:
    assert trial.path
    if not is_folder(trial.path):  # a loser may have been deleted to make room
        return
    with Folder(trial.path).fetched() as weights:
        mirror.client.log_artifacts(mirror.ids[trial.id], str(weights), Path(trial.path).name)
    mirror.set_tags(trial.id, {_SENT_TAG: trial_state(trial)})
