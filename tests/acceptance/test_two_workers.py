"""The two-worker cases that `make test` leaves out."""

from tests.workers.engine.test_two_workers import cases, comparison  # noqa: F401 (a fixture)


@cases(acceptance=True)
def test_on_two_workers(comparison, strategy, check, name):  # noqa: F811
    comparison.use(strategy)
    check(comparison, name)
