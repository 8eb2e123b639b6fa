import pytest

from tests.support.job_server import JobServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("orchestrator.jobs.client._POLL_SECONDS", 0.05)
    with JobServer() as server:
        yield server
