"""Classifies Banking77 with default settings, beside TF-IDF and logistic regression, and times label scoring.

    python -m benchmarks.classify --data FOLDER --output runs

A finished run in the output folder is not trained again.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline, make_union

import orchestrator as orc
from benchmarks import works
from orchestrator.dataprep.cache import ShardCache
from workers.data.shards import SplitReader

_TIMED_ROWS = 8


def _report(name: str, references: list[str], answers: list[str]) -> None:
    accuracy, f1 = accuracy_score(references, answers), f1_score(references, answers, average="macro")
    print(f"{name}: accuracy {accuracy:.4f}, macro F1 {f1:.4f}")


def _baselines(run: orc.Run, output: str, texts: list[str], references: list[str]) -> None:
    """Fits on the very rows that the adapter was trained on."""
    prepared = ShardCache(output, run.data.fingerprint).find()
    assert prepared
    rows = SplitReader(prepared.train).take(range(prepared.train.rows))
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    pipelines = {
        "scikit-learn's defaults": make_pipeline(TfidfVectorizer(), LogisticRegression(max_iter=1000)),
        "word and character n-grams, C=100": make_pipeline(
            make_union(words, characters), LogisticRegression(C=100, max_iter=1000)
        ),
    }
    for name, pipeline in pipelines.items():
        pipeline.fit([row.prompt for row in rows], [row.reply for row in rows])
        _report(f"TF-IDF and logistic regression, {name}", references, list(pipeline.predict(texts)))


@torch.no_grad()
def _time_scoring(run: orc.Run, texts: list[str]) -> None:
    """One by one is a forward pass of the same loaded model for each label, with logits only where needed."""
    tuned = orc.open_model(run)
    prompts = [prompt.ids for prompt in tuned._encode_all(texts, ())]
    labels = [ids.tolist() for ids in tuned._label_scorer._ids]

    def alone(prompt: list[int], label: list[int]) -> float:
        ids = torch.tensor([prompt + label[:-1]])
        logits = tuned._model(input_ids=ids, logits_to_keep=len(label), use_cache=False).logits[0]
        return float(logits.log_softmax(-1)[range(len(label)), label].sum())

    tuned.classify(texts[:1])  # which probes the model
    seconds, gap = np.zeros(2), 0.0
    for text, prompt in zip(texts, prompts, strict=True):
        started = time.perf_counter()
        (found,) = tuned.classify([text])
        between = time.perf_counter()
        expected = torch.tensor([alone(prompt, label) for label in labels]).softmax(0).numpy()
        seconds += (between - started, time.perf_counter() - between)
        gap = max(gap, np.abs(expected - list(found.probabilities.values())).max())
    tree, separate = seconds / len(texts)
    print(f"{len(labels)} labels: {tree:.2f} s a row, {separate:.2f} s one by one, {separate / tree:.1f}×")
    print(f"The probabilities agree within {gap:.1g}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--output", default="runs")
    parser.add_argument("--test-rows", type=int, default=500)
    options = parser.parse_args()
    train, test = (works.existing(options.data / f"banking77/{name}.csv") for name in ("train", "test"))
    spec = {"name": "banking77", "task": "classify", "output": options.output, "model": {"name": works.SMOL}}
    run = orc.run(spec | {"data": {"train": train, "max_rows": 2200}})
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, "rows.csv")
        print(orc.evaluate(run, data=test, rows=options.test_rows, output=written))
        with written.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
    texts, references, answers = ([row[name] for row in rows] for name in ("prompt", "reference", "answer"))
    _report("The adapter, by scikit-learn from the written file", references, answers)
    _baselines(run, options.output, texts, references)
    _time_scoring(run, texts[:: len(texts) // _TIMED_ROWS][:_TIMED_ROWS])


if __name__ == "__main__":
    main()
