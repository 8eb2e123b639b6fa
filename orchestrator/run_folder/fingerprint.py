"""What makes two specs the same run: their settings and their files' contents, never their paths."""

import importlib.util
from pathlib import Path

from pydantic import ValidationError

from orchestrator.dataprep.eval_sets import SetSources
from orchestrator.dataprep.image_detection import images_digest
from orchestrator.run_folder.free_keys import free_keys
from orchestrator.specs.errors import shown
from orchestrator.specs.search_space import default_space
from workers.data.sources import Source
from workers.sections import Params
from workers.sections.eval_sets import SETS
from workers.sections.evaluation import PICKLE
from workers.sections.sweep import RANK
from workers.spec import Spec, flatten, value_at
from workers.storage import Folder, digest, file_digest, folder_digest, is_remote

Digests = dict[str, str]  # of the files that a spec names, by spec key

_ENTRIES, IMAGES, LABELS = ".entries", ".images", ".labels"


def data_digests(spec: Spec, sources: list[Source]) -> Digests:
    """Digests the data files, their entries' settings, their labels' names and their images."""
    contents = {}
    for key, held_out in (("data.train", False), ("data.eval", True)):
        if own := [source for source in sources if source.held_out == held_out]:
            contents[key] = digest([file_digest(source.path) for source in own])
        if any(settings := [source.own_settings for source in own]):
            contents[key + _ENTRIES] = digest(settings)
        if any(labels := [source.labels for source in own]):
            contents[key + LABELS] = digest(labels)
        if spec.vision and (images := images_digest(spec, own)):
            contents[key + IMAGES] = images
    return contents


def set_digests(sets: SetSources) -> Digests:
    """Digests the files of `eval.sets`, with their labels' names, in place of each set's path."""
    return {
        f"{SETS}.{name}.path": digest([[file_digest(s.path), s.labels, s.own_settings] for s in sources])
        for name, sources in sets.items()
    }


def content_digests(spec: Spec, sources: list[Source], sets: SetSources | None = None) -> Digests:
    contents = data_digests(spec, sources) | set_digests(sets or {})
    for key, name in spec.model_files.items():
        if (path := Path(name)).is_absolute() and path.exists():
            contents[key] = folder_digest(path) if path.is_dir() else file_digest(path)
    if is_remote(adapter := spec.model.adapter or ""):
        with Folder(adapter).fetched() as local:
            contents["model.adapter"] = folder_digest(local)
    for metrics in (spec.eval.metrics, spec.objective.rewards):
        if functions := [metric.function.rpartition(":") for metric in metrics if metric.function]:
            code = [(code_digest(place), name) for place, _, name in functions]
            options = [entry.model_dump(exclude={"name", "function"}, exclude_none=True) for entry in metrics]
            parts = [[metric.name for metric in metrics], code]
            contents[metrics[0].key] = digest([*parts, options] if any(options) else parts)
    return contents


def code_digest(place: str) -> str:
    """Digests a Python file or a module's file. A missing module is reported later, when it is loaded."""
    if place.endswith(PICKLE):  # whose name is its digest, since a pickle's bytes vary
        return place.rpartition("/")[2]
    if place.endswith(".py"):
        return file_digest(place)
    try:
        found = importlib.util.find_spec(place)
    except Exception:  # it imports the packages above the module, which may raise anything
        return place
    return file_digest(found.origin) if found and found.origin and Path(found.origin).is_file() else place


def has_training_images(contents: Digests) -> bool:
    return f"data.train{IMAGES}" in contents


def base_key(pinned: Spec, contents: Digests) -> str:
    """Returns a key that is equal for jobs that load the same base model in the same way."""
    keys = {"name", "init", "revision", "dtype", "dropout", "trust_remote_code"}
    keys |= {"quantization", "quantize_experts"}
    return digest([pinned.model.model_dump(include=keys), contents.get("model.name"), bool(pinned.vision)])


def with_stored_defaults(spec: Spec, stored: Params) -> Spec:
    """Gives the keys that the spec leaves out the values that they got when a stored run began."""
    tree, defaults = spec.model_dump(), spec.defaults
    stored_here = {key: stored[key] for key in defaults.keys() & stored.keys()}
    if "sweep.space" not in defaults and stored_here.get("sweep.search") == "auto":
        stored_here = _without(stored_here, ("sweep.search", "sweep.scheduler"))  # which follow a given space
    if spec.compute.offload:  # which may have been set since, and does not go with a stored default of ddp
        stored_here = _without(stored_here, ("compute.strategy",))
    for key, value in stored_here.items():
        section, _, leaf = key.rpartition(".")
        # Not `assign`, which would let a stored default push out an alternative that the user has set since.
        (value_at(tree, section) if section else tree)[leaf] = value
    if spec.sweep and "sweep.space" in defaults.keys() - stored.keys():  # which follows the search
        tree["sweep"]["space"] = stored_here["sweep.space"] = default_space(tree)
    try:
        return Spec.model_validate(tree).marking_defaults(defaults | stored_here)
    except ValidationError:  # they conflict with the keys that are set, so this is another run
        return spec


def with_search_of(old: Spec, old_defaults: Params, new: Spec) -> Spec:
    """Lets a run that began with the default search be extended by a space, though that calls for TPE."""
    if (
        old.sweep
        and new.sweep
        and old_defaults.get("sweep.search") == "auto"
        and "sweep.search" in new.defaults
    ):
        search = new.sweep.model_dump(include={"search", "scheduler", "space"})
        return old.with_params({f"sweep.{key}": value for key, value in search.items()})
    return old


def rank_differences(old_defaults: Params, new: Spec) -> list[str]:
    """The default search keeps a rank that is given, so giving even the default rank makes another run."""
    if not (new.sweep and new.sweep.search == "auto" and "sweep.space" in old_defaults.keys() & new.defaults):
        return []
    was, is_now = ("searched" if RANK in defaults else "given" for defaults in (old_defaults, new.defaults))
    return [] if was == is_now else [f"{RANK} was {was} and is now {is_now}"]


def differences(
    old: Spec, old_contents: Digests, new: Spec, new_contents: Digests, idle: tuple[str, ...] = ()
) -> list[str]:
    """Lists the reasons why `new` is not the run that `old` started. `idle` keys are none, in this run."""
    ignored = free_keys(old, new) + idle
    before, after = (_without(flatten(spec.model_dump(mode="json")), ignored) for spec in (old, new))
    before, after = before | old_contents, after | new_contents
    found = []
    for section in ("lora", "vision", "sweep"):
        if (getattr(old, section) is None) != (getattr(new, section) is None):
            found.append(f"{section} was {'added' if getattr(new, section) else 'removed'}")
            before, after = (_without(keys, (section,)) for keys in (before, after))
    for name in sorted(old.eval.sets.keys() ^ new.eval.sets.keys()):
        found.append(f"{SETS}.{name} was {'added' if name in new.eval.sets else 'removed'}")
        before, after = (_without(keys, (f"{SETS}.{name}",)) for keys in (before, after))
    for key in before | after:
        if before.get(key) == after.get(key):
            continue
        if key.endswith(_ENTRIES):
            found.append(f"the settings inside {key.removesuffix(_ENTRIES)} changed")
        elif key.endswith((IMAGES, LABELS)):
            data, _, part = key.rpartition(".")
            found.append(f"the {part} of {data} changed")
        elif key in old_contents or key in new_contents:
            found.append(f"the contents of {key} changed")
        else:
            found.append(f"{key} was {shown(before.get(key))} and is now {shown(after.get(key))}")
    return found


def _without(keys: Params, sections: tuple[str, ...]) -> Params:
    prefixes = tuple(f"{section}." for section in sections)
    return {key: value for key, value in keys.items() if not f"{key}.".startswith(prefixes)}
