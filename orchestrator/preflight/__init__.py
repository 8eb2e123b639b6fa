"""`check`: what a job would do and cost, and what is wrong with it, without Ray or weights."""

import sys
import tempfile
from typing import Any

from orchestrator.dataprep.eval_sets import open_sets
from orchestrator.dataprep.in_memory import spec_with_rows
from orchestrator.dataprep.sources import resolve_run_sources
from orchestrator.preflight.report import Check
from orchestrator.reporting.progress import Progress
from orchestrator.run_folder.stored_data import on_recorded_commits
from orchestrator.specs import SpecLike, load_spec
from orchestrator.text import counted
from workers.data.sources import commits_of
from workers.storage import is_remote

__all__ = ["Check", "check"]

_LARGE_BYTES = 2**20  # from which the work is announced at once


def check(spec: SpecLike, *, data: Any = None, progress: bool = True) -> Check:
    """Reads all the data as `run` would, and trains nothing. `data` is as for `run`.

    Bad rows are counted, and the first one that would stop a run is in `error`. Any other fault in the spec
    or the data raises `InputError`. The progress of a long check goes to standard error.
    """
    if data is not None:
        with tempfile.TemporaryDirectory() as scratch:
            return check(spec_with_rows(spec, data, scratch), progress=progress)
    given = load_spec(spec)
    recorded = None if is_remote(given.output) else on_recorded_commits(given)
    resolved, sources = (recorded.spec, recorded.sources) if recorded else resolve_run_sources(given)
    sets = recorded.sets if recorded else open_sets(resolved, commits_of(sources))
    with Progress(sys.stderr, progress) as shown:
        if (size := sum(source.size for source in sources)) >= _LARGE_BYTES:
            shown.stage(f"Checking {size / 1e6:,.0f} MB of rows in {counted(len(sources), 'file')}")
        from orchestrator.preflight.assemble import assemble  # which takes seconds to import

        return assemble(resolved, sources, sets, shown.stage)
