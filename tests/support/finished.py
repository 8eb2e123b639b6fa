"""A finished run folder, trained by a real worker and written by the driver's code, without Ray."""

from dataclasses import replace

import orchestrator as orc
from orchestrator.dataprep.cache import DataSummary, ShardCache
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.driver.eval_sets import encode_missing_sets, store_sets
from orchestrator.driver.publish import publish_trial, publish_winner, summarize
from orchestrator.driver.request import make_requests
from orchestrator.filenames import RESULT
from orchestrator.inference.settings import write_settings
from orchestrator.run_folder.folder import start_run
from orchestrator.run_folder.journal import Journal
from tests.support import local, tiny
from tests.support.preparing import prepare_spec
from workers.contract.eval_sets import read_summaries
from workers.contract.protocol import Baseline
from workers.runtime.worker import Worker

# A generation.json for a run folder that is made up, and whose model does not exist.
MADE_UP_SETTINGS = {
    "format": 1,
    "chat": True,
    "stop_ids": [1],
    "max_new_tokens": 4,
    "trust_remote_code": False,
}


def finished_run(
    model, folder, settings=None, train=local.TRAIN_ROWS, held_out=local.EVAL_ROWS, reads_files=False
):
    """Its spec is folder/runs/job/spec.yaml. With `reads_files`, rows are read as the spec's `data` says."""
    if (settings := settings or {}).get("task") != "classify":
        settings = {"eval.generation.max_new_tokens": 6} | settings
    data = {"train": tiny.write_jsonl(folder / "train.jsonl", train)}
    data["eval"] = tiny.write_jsonl(folder / "eval.jsonl", held_out)
    if held_out == train:  # a blank line makes it another file, since a copy would not be trained on
        with open(data["eval"], "a") as file:  # noqa: PTH123
            file.write("\n")
    tree = {"name": "job", "output": folder / "runs", "model": {"name": model}, "data": data}
    spec = orc.load_spec(tree, local.DEFAULTS | settings)
    (request,), inputs = make_requests([spec]), open_inputs(spec)
    run, shared = request.folder, {}
    job = local.make_job(
        model, folder / "shards", settings, *(([], []) if reads_files else (train, held_out))
    )
    rows = DataSummary(len(train) + len(held_out), len(train), len(held_out), {}, {}, 0)
    if reads_files:
        prepared = prepare_spec(spec)
        ShardCache(spec.output, prepared.summary.fingerprint).write_manifest(prepared)
        job = replace(
            job, train=prepared.train, eval=prepared.eval, longest=prepared.longest, labels=prepared.labels
        )
        rows, shared = prepared.summary, prepared.shared
    worker = Worker(job := replace(job, spec=inputs.spec, trials=run / "trials"), local.Listener())

    pinned = inputs.spec.model
    start_run(run, spec, pinned.revision, request.contents, template_date=pinned.template_date)
    store_sets(request, encode_missing_sets(request, inputs), shared, lambda _: None)
    write_settings(run, inputs, request.sources, shared, job.labels)
    journal = Journal(run)
    journal.record_baseline(worker.do(Baseline()).scores)
    state = journal.record_suggestion({})
    state = replace(state, status="finished", history=local.train(job, worker, state.id))
    journal.record_report(publish_trial(run, spec, inputs.processor, state))
    result = replace(summarize(run, spec, rows, journal), status="finished", sets=read_summaries(run))
    publish_winner(run, spec, result)
    run.write_json(RESULT, result.to_dict())
    return orc.open_run(run.path)


def card_output(card, capsys):
    """What the program in a model card prints."""
    capsys.readouterr()
    exec(card.partition("```python")[2].rpartition("```")[0], {})
    return capsys.readouterr().out.removesuffix("\n")
