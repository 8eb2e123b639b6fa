"""A folder of TensorBoard's events for each trial, in the run folder. The files say what has been written."""

import io
import shlex
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.reporting.formatting import format_param
from orchestrator.run_folder.result import RunResult, Trial
from orchestrator.tracking.scalars import settled_steps, trial_params
from workers.contract.protocol import StepRecord
from workers.spec import Spec
from workers.storage import Folder

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

_PREFIX = "events.out.tfevents."


@dataclass
class _EventFile:
    """The file that this writer adds to a trial's folder. An earlier one may end in half a record."""

    folder: Folder
    name: str
    next_step: int
    is_new: bool = True
    uploaded: bytearray = field(default_factory=bytearray)

    def append(self, events: list["Event"]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        header = [Event(wall_time=time.time(), file_version="brain.Event:2")] if self.is_new else []
        records = RecordWriter(content := io.BytesIO())
        for event in header + events:
            records.write(event.SerializeToString())
        if self.folder.is_remote:  # where nothing can be appended
            self.uploaded += content.getvalue()
            self.folder.write(self.name, bytes(self.uploaded))
        else:
            self.folder.create()
            with Path(self.folder.file(self.name)).open("ab") as file:
                file.write(content.getvalue())
        self.is_new = False


class TensorBoardWriter:
    title = "TensorBoard"

    def __init__(self, folder: Folder, spec: Spec, run_id: str) -> None:
        self._folder, self._spec = folder / "tensorboard", spec
        self._files: dict[str, _EventFile] = {}
        self.pause_seconds = 60.0 if folder.is_remote else 3.0  # an object store charges for each request

    def write(self, run: RunResult, trial: Trial, records: list[StepRecord]) -> str:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        if trial.id not in self._files:
            self._files[trial.id] = _new_file(self._folder / trial.id)
        file, events = self._files[trial.id], []
        steps = settled_steps(self._spec, run, trial, records, file.next_step)
        if file.next_step == 0:
            params = {
                key: value if isinstance(value, int | float) else format_param(value)
                for key, value in trial_params(trial).items()
            }
            hparams = hparams_pb(params, trial_id=f"{run.name}/{trial.id}").SerializeToString()
            events.append(Event(wall_time=time.time(), summary=Summary.FromString(hparams)))
        while file.next_step in steps:  # after a restart, those before a checkpoint may arrive late
            values = [Summary.Value(tag=tag, simple_value=v) for tag, v in steps[file.next_step].items()]
            events.append(Event(wall_time=time.time(), step=file.next_step, summary=Summary(value=values)))
            file.next_step += 1
        if events:
            file.append(events)
        return f"TensorBoard shows this run with: tensorboard --logdir {shlex.quote(self._folder.path)}"

    def close(self) -> None:
        self._files.clear()


def _new_file(folder: Folder) -> _EventFile:
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    last = -1
    if names := [name for name in folder.names() if name.startswith(_PREFIX)]:
        with folder.fetched() as local:
            events = (event for name in names for event in LegacyEventFileLoader(str(local / name)).Load())
            steps = (e.step for e in events if any(v.HasField("simple_value") for v in e.summary.value))
            last = max(steps, default=-1)
    # TensorBoard reads a folder's files in the order of their names.
    return _EventFile(folder, f"{_PREFIX}{int(time.time())}.{len(names):04d}", last + 1)
