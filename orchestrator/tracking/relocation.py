"""Keeps a SQLite store's artifacts within reach when their output folder is moved or copied.

MLflow stores absolute paths, and has no call that changes them.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from orchestrator.run_folder.folder import read_identity, run_folders
from workers.storage import Folder

ARTIFACTS = "mlartifacts"
RUN_TAG = "orchestrator.run"  # has the id in run.json
_SQLITE = "sqlite:///"
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


def follow_move(uri: str, output: Path) -> bool:
    """Points the store at the artifacts that are now in `output`. Returns whether any had moved."""
    if not ((file := database_file(uri)) and file.is_file()):
        return False
    here = output / ARTIFACTS
    came_along = file.resolve().parent == output.resolve()
    with closing(sqlite3.connect(file, timeout=20)) as store, store:
        if not store.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone():
            return False
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location GLOB ?"
        roots = [root for (root,) in store.execute(query, [f"file://*/{ARTIFACTS}"])]
        moved = [root for root in roots if _has_moved(store, root, here, came_along)]
        for root in moved:
            for table, column in _PATH_COLUMNS:
                store.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"old": root, "new": here.as_uri()},
                )
    return bool(moved)


def _has_moved(store: sqlite3.Connection, root: str, here: Path, came_along: bool) -> bool:
    """Tells a move from a store that several output folders share, each with artifacts of its own."""
    there = Path(url2pathname(urlparse(root).path))
    if there.resolve() == here.resolve():
        return False
    query = "SELECT run_uuid, value FROM runs JOIN tags USING (run_uuid) "
    query += "WHERE key = ? AND instr(artifact_uri, ?) = 1"
    runs = dict(store.execute(query, [RUN_TAG, f"{root}/"]).fetchall())  # our ids, by MLflow's
    if any((here / run).is_dir() for run in runs):
        return came_along or not there.exists()  # the copy of a folder takes nothing from a shared store
    if there.exists():
        return False
    if not runs:
        return came_along
    # Its runs have sent no file yet.
    identities = map(read_identity, run_folders(Folder(str(here.parent))))
    return any(identity and identity.id in runs.values() for identity in identities)
