"""A metric's own fault fails its trial. A service that it cannot reach is no trial's fault."""

from urllib.error import URLError

import pytest
import requests

from workers.data.example import Example
from workers.errors import InputError, as_passing_fault
from workers.generation import metric_set
from workers.sections import Metric


def caused_by(cause, error):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_outage"),
    [
        (TimeoutError(), False),
        (FileNotFoundError(), False),
        (BrokenPipeError(), False),
        (requests.ConnectionError(), True),
        (caused_by(ConnectionRefusedError(), URLError("refused")), True),
    ],
    ids=repr,
)
def test_only_a_failed_connection_is_an_outage(monkeypatch, error, is_outage):
    def judge(prompts, completions):
        raise error

    monkeypatch.setattr(metric_set, "_load", lambda _: judge)
    metrics = metric_set.MetricSet([Metric(name="judge", function="any:judge")])
    with pytest.raises(InputError, match="judge failed on") as raised:
        metrics.scores([Example((), prompt="one")], ["two"])
    assert bool(as_passing_fault(raised.value)) == is_outage
