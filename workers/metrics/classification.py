"""A classifier's scores, as scikit-learn defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ACCURACY, MACRO_F1 = "accuracy", "macro_f1"
CONFIDENCE = "confidence"  # the answer's share of the probability that all labels have


def macro_f1(references: Sequence[str], answers: Sequence[str]) -> float:
    return float(weighted_macro_f1(references, answers, np.ones((1, len(references))))[0])


def weighted_macro_f1(
    references: Sequence[str], answers: Sequence[str], weights: NDArray[Any]
) -> NDArray[Any]:
    """Gives a score for each row of `weights`, which says how often each example counts.

    The mean is over the labels that occur there, as a reference or as an answer.
    """
    numbers: dict[str, int] = {}
    wanted, given = (
        np.array([numbers.setdefault(label, len(numbers)) for label in labels])
        for labels in (references, answers)
    )
    scores = []
    for counts in weights:
        hits = np.bincount(wanted, counts * (wanted == given), len(numbers))
        sizes = np.bincount(wanted, counts, len(numbers)) + np.bincount(given, counts, len(numbers))
        scores.append((2 * hits[sizes > 0] / sizes[sizes > 0]).mean())
    return np.array(scores)
