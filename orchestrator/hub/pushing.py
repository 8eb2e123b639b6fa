"""What goes to the Hub: weights, tokenizer, card and spec. Never a checkpoint or a row."""

import tempfile
from pathlib import Path

from orchestrator.filenames import CARD, SPEC
from orchestrator.hub.client import Repository
from orchestrator.hub.metrics import metric_files
from orchestrator.inference import check_dtype
from orchestrator.inference.model_source import ModelSource, RunLike, open_source
from orchestrator.reporting.model_card import in_repository
from orchestrator.run_folder.folder import read_spec, spec_text
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.result import RunResult
from workers.contract.protocol import Steps
from workers.errors import OrchestratorError, RunError, first_line
from workers.sections import Hub, Params
from workers.spec import Spec
from workers.storage import Folder, files_under

# Left from an earlier push, these would be loaded with the new files, or be taken to describe them.
_STALE_FILES = (
    r"(adapter_)?model[^/]*\.safetensors(\.index\.json)?|(adapter_|generation_)?config\.json|spec\.yaml"
    r"|(additional_)?chat_template.*\.jinja|tokenizer[^/]*|vocab\.\w+|merges\.txt"
    r"|(added_tokens|special_tokens_map|(pre)?processor_config)\.json"
)


def push(
    run: RunLike,
    repo: str,
    *,
    private: bool = True,
    merge: bool = False,
    dtype: str | None = None,
    token: str | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Uploads what `export` would write, and a run's spec, to the Hub as one commit. Returns the page's URL.

    `token` defaults to HF_TOKEN or the saved login.
    """
    repository = Repository(repo, private, token)
    with open_source(run, trust_remote_code) as source:
        check_dtype(source, merge, dtype)
        repository.check(base=source.base_model.name)
        return _push_model(source, repository, merge, dtype or "fp32", {})


def _push_model(source: ModelSource, repository: Repository, merge: bool, dtype: str, steps: Steps) -> str:
    from orchestrator.inference.exporting import write_adapter, write_checked

    with tempfile.TemporaryDirectory() as scratch:
        stage = Path(scratch)
        if source.is_adapter and not merge:  # a driver's node may have no room for the base model
            write_adapter(source, stage)
        else:
            write_checked(source, stage, merge, dtype)
        files: dict[str, Path | bytes] = {str(file.relative_to(stage)): file for file in files_under(stage)}
        files[CARD] = in_repository((stage / CARD).read_text("utf-8"), repository.name).encode()
        if origin := source.origin:
            # `tracking` and `hooks` name the user's own servers.
            pinned: Params = {"model.revision": origin.spec.model.revision, "tracking": {}, "hooks": []}
            files[SPEC] = spec_text(read_spec(Folder(origin.run.path)).with_params(pinned)).encode()
        metrics = metric_files(steps)
        stale = rf"{_STALE_FILES}|metrics/t\d+\.jsonl" if metrics else _STALE_FILES
        repository.commit({**files, **metrics}, f"Upload {source.name}", stale)
    return repository.url


def check_before_training(spec: Spec) -> str | None:
    """Raises if the push is sure to fail. Only warns of an outage, which may be over by the end."""
    try:
        if spec.hub.repo:
            Repository(spec.hub.repo, spec.hub.private).check(spec.model.name)
    except RunError as error:
        return f"hub.repo is unchecked: {error}"
    return None


def push_at_end(run: RunResult, hub: Hub) -> tuple[bool, str]:
    """Pushes a finished run. Returns whether it arrived, and a message. A failure leaves the run whole."""
    assert hub.repo
    try:
        trials = Journal(Folder(run.path)).trials.values() if hub.metrics else []
        steps = {state.id: state.history for state in trials}
        with open_source(run) as source:
            url = _push_model(source, Repository(hub.repo, hub.private), hub.merge, "fp32", steps)
    except Exception as error:
        cause = error if isinstance(error, OrchestratorError) else f"{first_line(error)}."
        return False, f"{run.name} is finished, but was not pushed: {cause} The same command pushes it again."
    return True, f"Pushed {run.name} to {url}"
