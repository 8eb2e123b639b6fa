"""Finds a spec's data as its stored run has it, though the Hub or this release's readers have moved on."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from orchestrator.dataprep.cache import ShardCache
from orchestrator.dataprep.commits import with_commits
from orchestrator.dataprep.eval_sets import SetSources, open_sets
from orchestrator.dataprep.sources import resolve_run_sources
from orchestrator.filenames import SETTINGS, SETTINGS_FORMAT
from orchestrator.run_folder.fingerprint import IMAGES, Digests, content_digests, data_digests
from orchestrator.run_folder.folder import FORMAT, StoredRun, read_result, stored_runs
from workers.data.sources import Source, commits_of, list_sources
from workers.errors import InputError
from workers.sections import HUB, Columns, Vision
from workers.spec import Spec


@dataclass(frozen=True)
class RunData:
    spec: Spec  # with a `vision` section if it reads images
    sources: list[Source]
    contents: Digests
    refusal: InputError | None = None  # that stands in the way of training, but not of a finished result
    sets: SetSources = field(default_factory=dict)


def resolve_data(given: Spec) -> RunData:
    """Opens and digests a spec's files. A stored run's own are those that it began with."""
    if recorded := on_recorded_commits(given):
        return recorded
    try:
        spec, sources = resolve_run_sources(given)
    except InputError as refusal:
        # Giving the encoding keeps the run, and the user should learn that it had been guessed.
        lacks_encoding = not given.data.encoding and "data.encoding" in str(refusal)
        if not lacks_encoding and (unopened := _unopened(given, refusal)):
            return unopened
        raise
    sets = open_sets(spec, commits_of(sources))
    return RunData(spec, sources, content_digests(spec, sources, sets), sets=sets)


def on_recorded_commits(given: Spec) -> RunData | None:
    """Opens the Hub data sets at a stored run's commits, if the spec then is that run."""
    set_paths = [path for settings in given.eval.sets.values() for path in settings.paths]
    if not any(path.startswith(HUB) for path in [*given.data.paths, *set_paths]):
        return None
    for run in _with_the_same_settings(given):
        with suppress(InputError):  # the Hub may no longer have a commit
            sources = resolve_run_sources(with_commits(run.spec, run.identity.commits))[1]
            sets = open_sets(run.spec, run.identity.commits)
            if not run.differences(contents := content_digests(run.spec, sources, sets)):
                return RunData(_with_vision_of(run, given), sources, contents, sets=sets)
    return None


def _unopened(given: Spec, refusal: InputError) -> RunData | None:
    """Knows an earlier release's run by its files' bytes. It needs none of their rows, but its shards."""
    for run in _with_the_same_settings(given):
        if run.identity.first_format == FORMAT or not (result := read_result(run.folder)):
            continue
        sources = list_sources(given.data)
        contents = {key: value for key, value in run.identity.contents.items() if key.endswith(IMAGES)}
        contents |= data_digests(given.model_copy(update={"vision": None}), sources)
        contents |= content_digests(given, [])  # of the model's files, and the user's code
        if run.differences(contents):
            continue
        if not run.folder.read_json(SETTINGS, SETTINGS_FORMAT)["chat"]:
            sources = [replace(source, columns=Columns(text="text")) for source in sources]
        gone = InputError(f"The shards of {run.folder.path} are gone, so its files must be read. {refusal}")
        has_shards = ShardCache(given.output, result.data.fingerprint).find()
        return RunData(_with_vision_of(run, given), sources, contents, None if has_shards else gone)
    return None


def _with_the_same_settings(given: Spec) -> Iterator[StoredRun]:
    for run in stored_runs(given):
        if not (run := replace(run, spec=_with_vision_of(run, run.spec))).differences(run.identity.contents):
            yield run


def _with_vision_of(run: StoredRun, spec: Spec) -> Spec:
    """Turns images on, if the run found some in its rows."""
    if spec.vision or run.stored.vision != Vision():
        return spec
    return spec.with_params({"vision": {}})
