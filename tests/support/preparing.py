"""Prepares shards from rows, on Ray Data or in this process, and compares the counts with `check`'s."""

from dataclasses import replace

import orchestrator as orc
from orchestrator.dataprep import pipeline
from orchestrator.dataprep.cache import ShardCache, fingerprint
from orchestrator.dataprep.inputs import open_inputs
from orchestrator.dataprep.scan import Scan
from orchestrator.run_folder.fingerprint import content_digests
from orchestrator.run_folder.trained_rows import history_of
from tests.support.tiny import write_jsonl
from workers.data.shards import SplitReader
from workers.data.sources import find_sources
from workers.secrets import WorkerEnv


def numbered(numbers, prompt=str):
    return [{"prompt": prompt(number), "completion": "yes", "number": number} for number in numbers]


def numbers(split):
    return [example.columns["number"] for example in SplitReader(split).take(range(split.rows))]


def each_in_process(items, function, reads_local_files=False):
    """Takes the last item first, since Ray promises no order."""
    for item in reversed(items):
        yield from function(item)


def prepare_rows(model, folder, files, output="runs", shares=None, task="sft", on_ray=False, **data):
    paths = [write_jsonl(folder / f"{index}.jsonl", rows) for index, rows in enumerate(files)]
    if shares:
        paths = [{"path": path, "share": share} for path, share in zip(paths, shares, strict=True)]
    tree = {
        "task": task,
        "output": folder / output,
        "model": {"name": model},
        "data": {"train": paths} | data,
    }
    return prepare_spec(orc.load_spec(tree), on_ray)


def prepare_spec(spec, on_ray=False, each=each_in_process):
    inputs, sources = open_inputs(spec), find_sources(spec.data, spec.dataset_type)
    contents, history = content_digests(spec, sources), history_of(spec)
    key = fingerprint(spec, contents, inputs.tokenizer, inputs.encoder.limit, history)
    cache = ShardCache(spec.output, key)
    assert cache.find() is None
    if on_ray:
        result = pipeline.prepare(spec.data, inputs.encoder, sources, cache, WorkerEnv(), history)
        assert cache.find() == result and not cache.folder.has("scratch")
        counted = orc.check(spec).data
    else:
        scratch = cache.folder / "scratch"
        result = pipeline._prepare(spec.data, inputs.encoder, sources, cache, scratch, each, history)
        counted = Scan(inputs, sources, lambda _: None, history=history).summary
    assert counted == replace(result.summary, fingerprint="")
    return result
