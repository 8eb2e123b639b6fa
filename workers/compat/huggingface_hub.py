"""Changes the Hub's address in a running process. Its clients read HF_ENDPOINT only on import."""

import os
import sys

from workers.secrets import WorkerEnv


class HubWorkerEnv(WorkerEnv):
    """Variables with HF_ENDPOINT among them, which a warm worker must follow before it uses the token."""

    def apply(self) -> None:
        super().apply()
        endpoint = os.environ["HF_ENDPOINT"].rstrip("/")
        settings: dict[str, dict[str, str | None]] = {
            "huggingface_hub.constants": {
                "ENDPOINT": endpoint,
                "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            },
            "transformers.utils.hub": {"_hf_api": None},
            "datasets.config": {
                "HF_ENDPOINT": endpoint,
                "HUB_DATASETS_URL": endpoint + "/datasets/{repo_id}/resolve/{revision}/{path}",
            },
        }
        for name, values in settings.items():
            if module := sys.modules.get(name):
                vars(module).update(values)
        if module := sys.modules.get("huggingface_hub.hf_api"):
            module.api.endpoint = endpoint
