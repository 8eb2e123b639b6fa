"""What a trial would have given alone and unbroken: one worker in this process, on the run's own shards."""

import json

from mlflow import MlflowClient

from orchestrator.dataprep.cache import ShardCache
from orchestrator.dataprep.cache import fingerprint as fingerprint_of
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.run_folder.fingerprint import content_digests
from tests.support import local
from workers.contract.protocol import Segment, WorkerJob, kept_record
from workers.data.sources import find_sources
from workers.runtime.worker import Worker
from workers.storage import Folder


def prepared(spec):
    inputs, contents = open_inputs(spec), content_digests(spec, find_sources(spec.data, spec.dataset_type))
    return ShardCache(
        spec.output, fingerprint_of(spec, contents, inputs.processor, inputs.encoder.limit)
    ).find()


def alone(spec, params, folder, until):
    """The trial's history, and the weights that it keeps. It has no `eval.sets`, which change neither."""
    data = prepared(spec)
    plain = spec.with_params(params | {"sweep": None, "compute": {}, "eval.sets": {}})
    job = WorkerJob(
        plain, Folder(str(folder)), data.train, data.eval, data.longest, False, threads=1, base=""
    )
    history = Worker(job, local.Listener()).do(Segment("t", {}, until)).history
    kept = kept_record(history, plain)["step"]
    return history, local.tensors(local.weights_folder(job, step=kept))


def metrics(run, trial):
    lines = (Folder(run.path) / "trials" / trial.id).read("metrics.jsonl").splitlines()
    return [json.loads(line) for line in lines]


def assert_mirrored(run, uri):
    client = MlflowClient(uri)
    parent = client.get_run(run.mlflow_run_id)
    everything = client.search_runs([parent.info.experiment_id])
    assert {found.info.run_id for found in everything} == {
        run.mlflow_run_id,
        *(t.mlflow_run_id for t in run.trials),
    }
    assert (parent.info.status, parent.data.metrics["best_eval_loss"]) == ("FINISHED", run.best.eval_loss)
    files = {artifact.path for artifact in client.list_artifacts(run.mlflow_run_id)}
    assert files == ({"spec.yaml", "samples.json"} if run.samples else {"spec.yaml"})
    for trial in run.trials:
        child = client.get_run(trial.mlflow_run_id)
        assert child.info.status == ("FAILED" if trial.status in ("diverged", "failed") else "FINISHED")
        assert child.data.tags["mlflow.parentRunId"] == run.mlflow_run_id
        assert [used.dataset.digest for used in child.inputs.dataset_inputs] == [run.data.fingerprint]
        assert all(float(child.data.params[key]) == value for key, value in trial.params.items())
        for name in ("loss", "eval_loss"):
            logged = sorted(
                (point.step, point.value) for point in client.get_metric_history(trial.mlflow_run_id, name)
            )
            assert logged == [(r["step"], r[name]) for r in metrics(run, trial) if r.get(name) is not None]
        artifacts = {artifact.path for artifact in client.list_artifacts(trial.mlflow_run_id, "adapter")}
        assert ("adapter/adapter_model.safetensors" in artifacts) == bool(trial.path)
