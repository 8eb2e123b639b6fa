"""What a trial would have given alone and unbroken: one worker in this process, on the run's own shards."""

import json
from pathlib import Path

from orchestrator.cache import ShardCache
from orchestrator.identity import content_digests
from orchestrator.inputs import open_inputs
from tests.support import local
from workers.data.sources import find_sources
from workers.protocol import Job, Segment, kept_record
from workers.storage import Folder
from workers.worker import Worker


def prepared(spec):
    inputs, contents = open_inputs(spec), content_digests(spec, find_sources(spec.data))
    return ShardCache(spec, contents, inputs.tokenizer, inputs.encoder.limit).find()


def alone(spec, params, folder, until):
    """The trial's history, and the weights that it keeps."""
    data = prepared(spec)
    plain = spec.with_params(params | {"sweep": None, "compute": {}})
    job = Job(plain, Folder(str(folder)), data.train, data.eval, data.longest, use_gpu=False, threads=1)
    history = Worker(job, local.Listener()).do(Segment("t", {}, until)).history
    kept = kept_record(history, plain.train.select)["step"]
    return history, local.tensors(local.weights_folder(job, step=kept))


def metrics(run, trial):
    lines = Path(run.path, "trials", trial.id, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
