import os
from functools import cache

import pytest

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}
for name in ("MLFLOW_TRACKING_URI", "ORCHESTRATOR_OUTPUT", "RAY_ADDRESS"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is the folder of a small random model, with a tokenizer and a chat template."""
    from tests.support.tiny import save_model

    return cache(lambda architecture="llama": save_model(architecture, tmp_path_factory.mktemp(architecture)))
