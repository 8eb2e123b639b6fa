import numpy as np
import pyarrow as pa
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from orchestrator.sweep.bootstrap import bootstrap, gaps

ROWS = 200


def table(nll, tokens=None, prompts=None, **metrics):
    tokens = np.ones(len(nll), int) if tokens is None else tokens
    return pa.table({"prompt": prompts or [""] * len(nll), "nll": nll, "tokens": tokens} | metrics)


def test_the_interval_is_that_of_a_paired_bootstrap_of_total_over_total():
    random = np.random.default_rng(0)
    tokens = random.integers(1, 50, ROWS)
    best = tokens * random.uniform(0, 5, ROWS)
    other = best + tokens * random.normal(0.02, 0.05, ROWS)
    (gap,) = gaps([table(best, tokens), table(other, tokens)], "eval_loss")

    def difference(best, other, tokens, axis):
        return (other - best).sum(axis) / tokens.sum(axis)

    expected = stats.bootstrap(
        (best, other, tokens), difference, paired=True, method="percentile", rng=random
    )
    assert gap.mean == pytest.approx(difference(best, other, tokens, 0))
    assert [gap.low, gap.high] == pytest.approx(list(expected.confidence_interval), abs=0.001)
    assert not gap.tied
    # The gap is far smaller than the spread between rows, so without the pairing it would be lost.
    assert gaps([table(best, tokens), table(other[::-1], tokens)], "eval_loss")[0].high > 0.2


def test_about_one_in_twenty_equal_trials_is_called_different():
    random = np.random.default_rng(0)
    best = random.uniform(1, 5, ROWS)
    found = gaps([table(best), *(table(best + random.normal(0, 0.3, ROWS)) for _ in range(400))], "eval_loss")
    assert 0.92 < np.mean([gap.tied for gap in found]) < 0.98


def test_repeating_each_prompt_adds_no_certainty():
    noise = np.random.default_rng(0).normal(size=20)
    prompts = [f"prompt {number}" for number in range(20)]
    (once,) = gaps([table(noise * 0, prompts=prompts), table(noise)], "eval_loss")
    (tenfold,) = gaps([table(np.zeros(ROWS), prompts=prompts * 10), table(np.tile(noise, 10))], "eval_loss")
    assert (tenfold.low, tenfold.high) == pytest.approx((once.low, once.high))


def test_a_task_metric_counts_rows_and_not_tokens():
    tokens, nll = np.array([100, 1, 1, 1]), np.zeros(4)
    tables = [table(nll, tokens, exact_match=scores) for scores in ([1.0] * 4, [0.0, 1, 1, 1], [1.0] * 4)]
    worse, same = gaps(tables, "exact_match")
    assert (worse.mean, worse.high, worse.tied) == (-0.25, 0, True)
    assert (same.low, same.high, same.tied) == (0, 0, True)


def test_one_row_gives_no_interval():
    assert gaps([table([1.0]), table([2.0])], "eval_loss") == []


def test_macro_f1s_interval_holds_the_true_score_although_classes_are_small():
    random = np.random.default_rng(0)

    def answers(rows):
        wanted = random.integers(0, 30, rows)
        given = np.where(random.random(rows) < 0.75, wanted, random.integers(0, 30, rows))
        return table(np.zeros(rows), reference=wanted.astype(str), answer=given.astype(str))

    def score(rows):
        return f1_score(rows["reference"].to_pylist(), rows["answer"].to_pylist(), average="macro")

    true, samples = score(answers(20_000)), [answers(ROWS) for _ in range(20)]
    found = bootstrap(samples, "macro_f1")
    assert found[0] == pytest.approx(list(map(score, samples)))
    low, high = np.percentile(found[1:], [2.5, 97.5], axis=0)
    assert ((low < true) & (true < high)).mean() >= 0.85 and (high - low).max() < 0.2
    (same,) = gaps([samples[0], samples[0]], "macro_f1")
    assert (same.low, same.high) == (0, 0)
