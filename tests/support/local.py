"""Drives a Worker directly, without Ray."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file

from tests.support import tiny
from workers.contract.checkpoint import OPTIMIZER, SCORED_ROWS, WEIGHTS, Checkpoints
from workers.contract.protocol import Segment, WorkerJob
from workers.contract.schedule import Schedule
from workers.data.readers import Record
from workers.data.shards import write_split
from workers.data.shards.blocks import joined
from workers.data.sources import Source
from workers.data.tokenize.encode import Encoder
from workers.model.pretrained import load_tokenizer
from workers.model.processors import load_image_processor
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
}
COLUMNS = {
    "sft": Columns(prompt="prompt", completion="completion"),
    "pretrain": Columns(text="completion"),
    "dpo": Columns(prompt="prompt", chosen="completion", rejected="rejected"),
}


def make_job(model, folder, settings=None, train=TRAIN_ROWS, held_out=EVAL_ROWS, use_gpu=False, threads=1):
    tree = {"name": "test", "output": str(folder), "model": {"name": model}, "data": {"train": "rows.jsonl"}}
    spec = Spec.model_validate(tree).with_params(DEFAULTS | (settings or {}))
    tokenizer, columns = load_tokenizer(spec.model, spec.vision), COLUMNS.get(spec.task, COLUMNS["sft"])
    encoder = Encoder(
        tokenizer,
        spec.data,
        None,
        spec.dataset_type,
        load_image_processor(spec.model, spec.vision, tokenizer),
    )
    source = Source("rows", columns.model_copy(update={"image": spec.vision and "image"}), (), False)
    splits, longest = [], 0
    for name, content in (("train", train), ("eval", held_out)):
        records = [Record(f"line {line}", json.dumps(row)) for line, row in enumerate(content, 1)]
        examples = [encoder.encode(source, record).example for record in records]
        examples = list(joined(examples, encoder.limit)) if spec.task == "pretrain" else examples
        splits.append(write_split(Folder(str(folder)) / name, examples))
        longest = max([longest, *(len(one) for example in examples for one in example.sequences)])
    return WorkerJob(spec, Folder(str(folder)) / "trials", *splits, longest, use_gpu, threads, base=model)


class Listener:
    """The driver's end of the channel. It can ask for a stop, as Ctrl-C does."""

    def __init__(self, stop_at=None, order="stop"):
        self.notes, self.steps, self.stop_at, self.order = [], [], stop_at, order

    def note(self, text):
        self.notes.append(text)

    def report(self, trial, record):
        self.steps.append(record["step"])
        return self.order if record["step"] == self.stop_at else "continue"


def train(job, worker=None, trial="t", params=None):
    """Runs a whole trial as one segment, and returns its history."""
    steps = Schedule(job.spec.with_params(params or {}).train, job.train.rows).steps
    return (worker or Worker(job, Listener())).do(Segment(trial, params or {}, steps)).history


def calls_to(module_class, job):
    """The shape of the first input of each call to such a module, during one trial."""
    worker, shapes = Worker(job, Listener()), []
    train(job, worker, trial="warm-up")  # so that the start-up probe is not counted

    def record(module, inputs):
        if module_class(module):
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


def assert_same_training(one, other, rtol=1e-5):
    for name in ("step", "lr", "tokens"):
        assert column(one, name) == column(other, name)
    for name in ("loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(column(one, name), column(other, name), rtol=rtol, atol=0)


def assert_close_tensors(one, other, tolerance=1e-4):
    assert one.keys() == other.keys()
    for name in one:
        assert one[name].shape == other[name].shape, name
        assert (one[name] - other[name]).norm() <= tolerance * other[name].norm(), name


def identical(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
