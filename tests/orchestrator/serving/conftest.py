import pytest

import orchestrator as orc


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("ORCHESTRATOR_API_KEY", raising=False)


@pytest.fixture(scope="module")
def served(trained):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ORCHESTRATOR_API_KEY", raising=False)
        with orc.serve(trained, port=0, engine="transformers") as server:
            yield server
