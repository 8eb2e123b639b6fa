"""A classifier's results by class and by confidence, the same for `eval` and for the report."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa

from workers.metrics.classification import CONFIDENCE

_CONFUSIONS = 10
_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class ClassScores:
    label: str
    rows: int  # whose reference it is
    precision: float | None  # None if it was never the answer
    recall: float | None  # None if it was never the reference
    f1: float
    is_trained: bool


@dataclass(frozen=True)
class Confusion:
    reference: str
    answer: str
    rows: int


@dataclass(frozen=True)
class Coverage:
    """The rows whose confidence is at least this."""

    confidence: float
    rows: int
    coverage: float  # their share of all rows
    accuracy: float | None


@dataclass(frozen=True)
class Classification:
    classes: list[ClassScores]  # from the lowest F1 up
    confusions: list[Confusion]  # the commonest
    coverage: list[Coverage]

    def tables(self) -> dict[str, list[list[str]]]:
        """Each table by its title, as cells of text under a row of headings."""
        classes = [
            [
                scores.label if scores.is_trained else f"{scores.label} (not in training)",
                f"{scores.rows:,}",
                *map(_share, (scores.precision, scores.recall, scores.f1)),
            ]
            for scores in self.classes
        ]
        confusions = [[pair.reference, pair.answer, f"{pair.rows:,}"] for pair in self.confusions]
        coverage = [
            [f"{part.confidence:.2f}", f"{part.rows:,}", f"{part.coverage:.1%}", _share(part.accuracy)]
            for part in self.coverage
        ]
        tables = {
            "Classes, weakest first": [["label", "rows", "precision", "recall", "F1"], *classes],
            "Commonest confusions": [["reference", "answer", "rows"], *confusions],
            "Accuracy against coverage": [["confidence at least", "rows", "coverage", "accuracy"], *coverage],
        }
        return {title: rows for title, rows in tables.items() if len(rows) > 1}


def classification_of(scored: pa.Table, labels: tuple[str, ...]) -> Classification:
    """Takes an evaluation's table of rows, and the labels that the model was trained on."""
    pairs = list(zip(scored["reference"].to_pylist(), scored["answer"].to_pylist(), strict=True))
    wanted, given = (Counter(side) for side in zip(*pairs, strict=True))
    hits = Counter(answer for reference, answer in pairs if reference == answer)
    classes = [
        ClassScores(
            label,
            wanted[label],
            _ratio(hits[label], given[label]),
            _ratio(hits[label], wanted[label]),
            2 * hits[label] / (wanted[label] + given[label]),
            label in labels,
        )
        for label in sorted(wanted | given)
    ]
    mistakes = Counter(sorted(pair for pair in pairs if pair[0] != pair[1]))
    rows = list(zip(scored[CONFIDENCE].to_pylist(), pairs, strict=True))
    coverage = []
    for least in _THRESHOLDS:
        right = [reference == answer for confidence, (reference, answer) in rows if confidence >= least]
        coverage.append(Coverage(least, len(right), len(right) / len(rows), _ratio(sum(right), len(right))))
    return Classification(
        sorted(classes, key=lambda scores: (scores.f1, -scores.rows)),
        [Confusion(*pair, count) for pair, count in mistakes.most_common(_CONFUSIONS)],
        coverage,
    )


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _share(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"
