"""What goes to the Hub: weights, tokenizer, card and spec. Never a checkpoint, a row or a path."""

import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.filenames import CARD, SETTINGS, SPEC
from orchestrator.hub.client import Repository
from orchestrator.hub.metrics import metric_files
from orchestrator.hub.paths import config_without_paths, spec_without_paths
from orchestrator.inference import check_dtype
from orchestrator.inference.model_source import ADAPTER_CONFIG, ModelSource, RunLike, open_source
from orchestrator.reporting.model_card import in_repository, is_local
from orchestrator.run_folder.folder import read_identity, read_result, read_spec
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.result import RunResult
from workers.contract.protocol import Steps
from workers.errors import InputError, OrchestratorError, RunError, StoreError, first_line
from workers.sections import Hub
from workers.spec import Spec
from workers.storage import Folder, files_under

_PUSHED = ".pushed"  # in a run's folder: the winner that `hub.repo` has
_ALWAYS_WRITTEN = (SETTINGS, SPEC, "tokenizer.json", "tokenizer_config.json")
_FROM_ROWS = {"system": "system prompt", "tools": "tools"}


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

    withheld = [] if repository.private else _defaults_from_rows(source)
    source = replace(source, saved=source.saved.model_copy(update=dict.fromkeys(withheld)))
    with tempfile.TemporaryDirectory() as scratch:
        stage = Path(scratch)
        if source.is_adapter and not merge:
            _check_base_is_on_hub(source.model.name, "Add --merge")
            write_adapter(source, stage)  # a driver's node may have no room for the base model
        else:
            write_checked(source, stage, merge, dtype)
        files: dict[str, Path | bytes] = {str(file.relative_to(stage)): file for file in files_under(stage)}
        for name in [name for name in files if name.endswith("config.json")]:
            files[name] = config_without_paths((stage / name).read_bytes())
        card = in_repository((stage / CARD).read_text("utf-8"), repository.name)
        if withheld:
            what = " and ".join(_FROM_ROWS[key] for key in withheld)
            note = (
                f"These files lack the {what} of the training rows, which each prompt must therefore bring."
            )
            card += f"\n{note}\n"
            print(f"{repository.name} is public, so no text of the rows is pushed. {note}", file=sys.stderr)
        files[CARD] = card.encode()
        if origin := source.origin:
            folder = Folder(origin.run.path)
            identity, spec = read_identity(folder), read_spec(folder)
            files[SPEC] = spec_without_paths(identity.pinned(spec) if identity else spec)
        metrics = metric_files(steps)
        if repository.commit(files | metrics, f"Upload {source.name}", "" if metrics else "metrics/.*"):
            print(f"{repository.name} keeps its own {CARD}. The export has this model's.", file=sys.stderr)
    return repository.url


def _defaults_from_rows(source: ModelSource) -> list[str]:
    """The keys of generation.json whose text is in a run's rows, and not in its spec."""
    if not source.origin:
        return []
    saved = source.saved
    in_spec = [source.origin.spec.data.system, *(own.format.system for own in saved.columns if own.format)]
    return [key for key in _FROM_ROWS if getattr(saved, key) not in (None, *in_spec)]


def _check_base_is_on_hub(base: str | None, how_to_merge: str) -> None:
    if base and is_local(base):
        raise InputError(
            f"The base model is the folder {base}, so nobody could load this adapter from the Hub. "
            f"{how_to_merge} to push the whole model, or train on a model that is on the Hub."
        )


def check_before_training(spec: Spec) -> str | None:
    """Raises if the push is sure to fail. Only warns of an outage, which may be over by the end."""
    if not spec.hub.repo:
        return None
    is_adapter, warning = spec.lora and not spec.hub.merge, None
    names = [ADAPTER_CONFIG, "adapter_model.safetensors"] if is_adapter else ["config.json"]
    try:
        Repository(spec.hub.repo, spec.hub.private).check(spec.model.name, [*_ALWAYS_WRITTEN, *names])
    except RunError as error:
        warning = f"hub.repo is unchecked: {error}"
    if is_adapter:
        _check_base_is_on_hub(spec.model.name, "Set hub.merge: true")
    return warning


def push_at_end(run: RunResult, hub: Hub) -> tuple[bool, str]:
    """Pushes a finished run. Returns whether it arrived, and a message. A failure leaves the run whole."""
    assert hub.repo
    folder = Folder(run.path)
    try:
        folder.remove(_PUSHED)
        trials = Journal(folder).trials.values() if hub.metrics else []
        steps = {state.id: state.history for state in trials}
        with open_source(run) as source:
            url = _push_model(source, Repository(hub.repo, hub.private), hub.merge, "fp32", steps)
    except Exception as error:
        cause = error if isinstance(error, OrchestratorError) else f"{first_line(error)}."
        return False, f"{run.name} is finished, but was not pushed: {cause} The same command pushes it again."
    with suppress(OSError, StoreError):  # without the file, a pause is only called off
        folder.write(_PUSHED, _winner(run))
    return True, f"Pushed {run.name} to {url}"


def is_pushed(folder: Folder) -> bool:
    """Whether a run has been pushed by its `hub.repo`, and has not gone on since."""
    result = read_result(folder) if folder.has(_PUSHED) else None
    return bool(result and result.status == "finished" and folder.read(_PUSHED) == _winner(result))


def _winner(run: RunResult) -> bytes:
    return f"{run.best.id} {run.best.steps}".encode() if run.best else b""
