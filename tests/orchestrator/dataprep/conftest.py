"""A run's own preparation of its data, with Ray's tasks done in this process."""

import io
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import orchestrator as orc
from orchestrator.dataprep.cache import Prepared
from orchestrator.driver import launch
from orchestrator.driver.request import make_requests
from orchestrator.filenames import RESULT
from orchestrator.reporting.progress import Progress
from orchestrator.run_folder.folder import start_run
from orchestrator.run_folder.result import RunResult, Scores
from orchestrator.run_folder.trained_rows import record_trained_rows
from tests.support.preparing import each_in_process, numbers
from tests.support.tiny import write_jsonl
from workers.spec import Spec
from workers.storage import Folder


@dataclass(frozen=True)
class Begun:
    spec: Spec
    folder: Folder
    data: Prepared
    output: str
    train: list[int]  # the rows' numbers
    held_out: list[int]


@pytest.fixture
def spec_of(tiny, tmp_path):
    def spec_of(rows, name="job", **settings):
        train = write_jsonl(tmp_path / f"{name}.jsonl", rows) if isinstance(rows, list) else rows
        model = {} if "model.adapter" in settings else {"name": tiny()}
        tree = {"name": name, "output": tmp_path / "runs", "model": model, "data": {"train": train}}
        return orc.load_spec(tree, settings)

    return spec_of


@pytest.fixture
def begin(monkeypatch):
    """Takes a spec as far as its first step. `meanwhile` is called once its files are fingerprinted."""
    monkeypatch.setattr("orchestrator.dataprep.pipeline._each_on_ray", lambda _, *job: each_in_process(*job))
    monkeypatch.setattr(launch.cluster, "nodes", lambda: [SimpleNamespace(cpus=1)])

    def begin(spec, meanwhile=lambda: None):
        (request,), output = make_requests([spec]), io.StringIO()
        progress, folder = Progress(output), request.folder
        inputs, _ = launch._open_inputs(request, progress)
        data = launch._find_or_prepare(request, inputs, progress, meanwhile)
        start_run(folder, request.spec, None, request.contents)
        record_trained_rows(folder, request.spec, data)
        folder.write_json(
            RESULT, RunResult(folder.path, "interrupted", data.summary, Scores(None), []).to_dict()
        )
        rows = ([], []) if data.summary.train_blocks else (numbers(data.train), numbers(data.eval))
        return Begun(request.spec, folder, data, output.getvalue(), *rows)

    return begin
