"""The form `owner/name@revision`, in which a tokenizer or an encoder names a branch, a tag or a commit."""

from pathlib import Path

REVISION_KEYS = ("model.tokenizer", "vision.encoder")  # a model has `model.revision` instead


def is_hub_id(name: str) -> bool:
    """Tells it from a folder, which a loaded spec names by its absolute path or its URI."""
    return not (Path(name).is_absolute() or "://" in name)


def split_revision(name: str) -> tuple[str, str | None]:
    """Returns a Hub id and its revision, or a folder as it is."""
    repo, _, revision = name.partition("@") if is_hub_id(name) else (name, "", "")
    return repo, revision or None
