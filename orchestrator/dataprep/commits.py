"""Holds a spec to the Hub commits of its data sets, its tokenizer and its encoder."""

from workers.data.sources import Commits
from workers.data.sources.hub import at_commit
from workers.sections import Params
from workers.sections.eval_sets import SETS
from workers.sections.revisions import REVISION_KEYS, split_revision
from workers.spec import Spec


def with_commits(spec: Spec, commits: Commits) -> Spec:
    """Adds @commit to each name that `commits` has."""
    pinned: Params = {}
    for key in REVISION_KEYS:
        if (name := spec.model_files.get(key, "")) in commits:
            pinned[key] = f"{split_revision(name)[0]}@{commits[name]}"
    for split in ("train", "eval"):
        entries = spec.data.entries(split)
        paths = [[at_commit(path, commits) for path in entry.paths] for entry in entries]
        if paths != [entry.paths for entry in entries]:
            written = (entry.model_dump(exclude_none=True) for entry in entries)
            pinned[f"data.{split}"] = [
                entry | {"path": own} for entry, own in zip(written, paths, strict=True)
            ]
    for name, settings in spec.eval.sets.items():
        if (own := [at_commit(path, commits) for path in settings.paths]) != settings.paths:
            pinned[f"{SETS}.{name}.path"] = own
    return spec.with_params(pinned) if pinned else spec
