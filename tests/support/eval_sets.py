"""Gives a worker's job `eval.sets`, through the driver's own code."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.dataprep.eval_sets import encode_sets, open_sets
from orchestrator.dataprep.inputs import open_inputs
from tests.support import local, tiny
from workers.contract.eval_sets import write_sets

ROWS = tiny.rows(5, start=200)
LONG_ROW = {"prompt": "on and on", "completion": " ".join(tiny.WORDS * 5)}  # longer than any of `tiny.rows`


def with_sets(job, **rows):
    """Each keyword is a set's name, with its rows."""
    run = job.trials.parent
    paths = {name: tiny.write_jsonl(Path(run.path, f"{name}.jsonl"), own) for name, own in rows.items()}
    spec = job.spec.with_params({"eval.sets": paths})
    encoded = encode_sets(spec, open_inputs(spec).encoder, open_sets(spec, {}))
    nothing = np.array([], np.int64)
    write_sets(run, {found.name: (found.examples, found.summarize(nothing, None)[0]) for found in encoded})
    return replace(job, spec=spec)


def without_sets(history):
    """The records without their times, and without the loss of the set `chat`."""
    return [
        {name: value for name, value in record.items() if name != "eval_chat_loss"}
        for record in local.without_times(history)
    ]
