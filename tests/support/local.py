"""Drives a Worker directly, without Ray."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file

from tests.support import tiny
from workers.contract.checkpoint import OPTIMIZER, SCORED_ROWS, WEIGHTS, Checkpoints
from workers.contract.plan import Plan
from workers.contract.protocol import Segment, WorkerJob
from workers.data.readers import Record
from workers.data.shards import write_split
from workers.data.shards.blocks import join_into_blocks
from workers.data.sources import Source
from workers.data.tokenize.encode import Encoder
from workers.model.pretrained import load_tokenizer
from workers.model.vision.processors import load_image_processor
from workers.runtime.worker import Worker
from workers.sections import Columns
from workers.spec import Spec
from workers.storage import Folder

TRAIN_ROWS, EVAL_ROWS = tiny.rows(7), tiny.rows(7, start=100)
# With 7 rows, each epoch ends on a short step. The clip is low enough to bite.
DEFAULTS = {
    "data.shuffle": False,
    "lora.r": 3,
    "lora.alpha": 6,
    "train.lr": 3e-3,
    "train.batch_size": 4,
    "train.epochs": 2,
    "train.clip": 0.3,
    "train.weight_decay": 0.1,
    "train.keep_checkpoints": 20,
    "train.eval_every": None,
}


def _columns(dataset_type):
    if dataset_type.joins_documents:
        return Columns(text="completion")
    if dataset_type.takes_pairs:
        return Columns(prompt="prompt", chosen="completion", rejected="rejected")
    return Columns(prompt="prompt", completion="completion")


def make_job(
    model,
    folder,
    settings=None,
    train=TRAIN_ROWS,
    held_out=EVAL_ROWS,
    use_gpu=False,
    threads=1,
    defaults=DEFAULTS,
):
    tree = {"name": "test", "output": str(folder), "model": {"name": model}, "data": {"train": "rows.jsonl"}}
    spec = Spec.model_validate(tree).with_params(defaults | (settings or {}))
    tokenizer, columns = load_tokenizer(spec.model, spec.vision), _columns(spec.dataset_type)
    encoder = Encoder(
        tokenizer,
        spec.data,
        None,
        spec.dataset_type,
        load_image_processor(spec.model, spec.vision, tokenizer),
    )
    source = Source("rows", columns.model_copy(update={"image": "image" if spec.vision else None}), (), False)
    splits, longest = [], 0
    for name, content in (("train", train), ("eval", held_out)):
        records = [Record(f"line {line}", json.dumps(row)) for line, row in enumerate(content, 1)]
        examples = [encoder.encode(source, record).example for record in records]
        examples = (
            list(join_into_blocks(examples, encoder.limit)) if spec.dataset_type.joins_documents else examples
        )
        splits.append(write_split(Folder(str(folder)) / name, examples))
        longest = max([longest, *(len(sequence) for example in examples for sequence in example.sequences)])
    labels = tuple(sorted({row["completion"] for row in train})) if spec.dataset_type.has_labels else ()
    return WorkerJob(
        spec, Folder(str(folder)) / "trials", *splits, longest, use_gpu, threads, base=model, labels=labels
    )


class Listener:
    """The driver's end of the channel. It can ask for a stop, as Ctrl-C does."""

    def __init__(self, stop_at=None, order="stop"):
        self.notes, self.steps, self.stop_at, self.order = [], [], stop_at, order

    def note(self, text):
        self.notes.append(text)

    def waiting_for(self, what):
        return "continue"

    def report(self, trial, record):
        self.steps.append(record["step"])
        return self.order if record["step"] == self.stop_at else "continue"


def train(job, worker=None, trial="t", params=None):
    """Runs a whole trial as one segment, and returns its history."""
    steps = Plan(job.spec.with_params(params or {}), job.train.rows, job.eval.rows).steps
    return (worker or Worker(job, Listener())).do(Segment(trial, params or {}, steps)).history


def calls_to(is_watched, job):
    """Records the shape of the first input of each call to a watched module, during one trial."""
    worker, shapes = Worker(job, Listener()), []
    train(job, worker, trial="warm-up")  # so that the start-up probe is not counted

    def record(module, inputs):
        if is_watched(module):
            shapes.append(tuple(inputs[0].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        history = train(job, worker)
    return shapes, history


def checkpoint_folder(job, trial="t", step=None):
    checkpoints = Checkpoints(job.trials / trial)
    return Path(checkpoints.at(step or checkpoints.steps()[-1]).path)


def weights_folder(job, trial="t", step=None):
    return checkpoint_folder(job, trial, step) / WEIGHTS


def scored_rows(job, trial="t", step=None):
    return pq.read_table(checkpoint_folder(job, trial, step) / SCORED_ROWS).to_pydict()


def tensors(folder):
    (file,) = Path(folder).glob("*model.safetensors")
    return load_file(file)


def first_moments(job, trial="t", step=None):
    """Adam's running mean of the clipped gradients.

    Runs are compared by these and not by their weights: where a gradient happens to be near Adam's epsilon,
    the update magnifies its rounding ten thousand times.
    """
    saved = load_file(checkpoint_folder(job, trial, step) / OPTIMIZER)
    return {name.removesuffix(".exp_avg"): saved[name] for name in saved if name.endswith(".exp_avg")}


def without_times(history):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in history]


def column(history, name):
    return [record[name] for record in history if name in record]


def assert_same_training(first, second, rtol=1e-5):
    for name in ("step", "lr", "tokens"):
        assert column(first, name) == column(second, name)
    for name in ("loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(column(first, name), column(second, name), rtol=rtol, atol=0)


def assert_close_tensors(first, second, tolerance=1e-4):
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].shape == second[name].shape, name
        assert (first[name] - second[name]).norm() <= tolerance * second[name].norm(), name


def identical(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
