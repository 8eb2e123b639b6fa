"""`check`: what a job would do and cost, and what is wrong with it, without Ray or weights."""

import tempfile
from typing import Any

from orchestrator.dataprep.in_memory import spec_with_rows
from orchestrator.dataprep.sources import resolve_run_sources
from orchestrator.preflight.report import Check
from orchestrator.specs import SpecLike, load_spec

__all__ = ["Check", "check"]


def check(spec: SpecLike, *, data: Any = None) -> Check:
    """Reads all the data as `run` would, and trains nothing. `data` is as for `run`.

    Bad rows are counted, and the first one that would stop a run is in `error`. Any other fault in the spec
    or the data raises `InputError`.
    """
    if data is not None:
        with tempfile.TemporaryDirectory() as scratch:
            return check(spec_with_rows(spec, data, scratch))
    resolved, sources = resolve_run_sources(load_spec(spec))
    from orchestrator.preflight.assemble import assemble

    return assemble(resolved, sources)
