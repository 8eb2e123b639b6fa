"""The connection to a cluster's job server, set up as `ray job` does it, with errors of our own."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from orchestrator.process import temporary_env
from workers.errors import InputError, RunError, first_line
from workers.secrets import has_password

if TYPE_CHECKING:
    from orchestrator.cluster.ray_compat import JobClient

SILENCE_SECONDS = 30


class JobServerDown(RunError):
    """The job server did not answer."""


class JobServer:
    def __init__(self, url: str) -> None:
        if has_password(url) or not re.match(r"https?://[^/]", url):
            example = "such as http://127.0.0.1:8265"
            raise InputError(f"url must be the Ray dashboard's, {example}, with no password.")
        self._url = url
        self._client: JobClient | None = None

    @contextmanager
    def client(self, timeout: float = SILENCE_SECONDS) -> Iterator["JobClient"]:
        """Yields Ray's client, whose requests give up after `timeout` seconds of silence."""
        from ray.exceptions import AuthenticationError

        from orchestrator.cluster import ray_compat

        try:
            with refusing_bad_values():
                self._client = self._client or self._connect(timeout)
                self._client.timeout = timeout
                yield self._client
        except AuthenticationError:
            fix = "Set RAY_AUTH_TOKEN to the cluster's, or RAY_AUTH_MODE=disabled if it has none"
            proxy = "A proxy's headers go in RAY_JOB_HEADERS"
            raise InputError(f"{self._url} wants another token. {fix}. {proxy}.") from None
        except (OSError, RuntimeError) as error:
            if self._client and ray_compat.is_unknown_job(error):
                fix = "`ray job list` shows those that it has"
                raise InputError(f"{self._url} has no such job. {fix}.") from None
            cause = first_line(error)[:200]
            raise JobServerDown(
                f"Ray Jobs does not answer at {self._url} ({cause}). Check the URL."
            ) from None

    def check_version(self) -> None:
        """Refuses a cluster of another minor version, whose internals this package has not been tested on."""
        import ray

        with self.client() as client:
            theirs = client.ray_version
        if theirs.split(".")[:2] != (needed := ray.__version__.split(".")[:2]):
            cause = f"{self._url} runs Ray {theirs}, and this package needs Ray {'.'.join(needed)}"
            raise InputError(f"{cause}. Install lora-orchestrator on its nodes, and start Ray there again.")

    def _connect(self, timeout: float) -> "JobClient":
        from orchestrator.cluster import ray_compat

        ray_compat.quiet_job_uploads()
        verify = os.environ.get("REQUESTS_CA_BUNDLE") or True  # by itself, the log's WebSocket ignores it
        with temporary_env({"RAY_API_SERVER_ADDRESS": self._url}):  # Ray prefers the variable to the argument
            return ray_compat.JobClient(self._url, timeout, headers=_headers(), verify=verify)


@contextmanager
def refusing_bad_values() -> Iterator[None]:
    try:
        yield
    except OSError:  # such as a reply that is not JSON, which is a ValueError too
        raise
    except (ValueError, TypeError) as error:
        fix = "Check the URL and the runtime environment."
        raise InputError(f"Ray refuses the job ({first_line(error)}). {fix}") from None


def _headers() -> dict[str, str]:
    with suppress(ValueError):
        headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
        if isinstance(headers, dict) and all(isinstance(value, str) for value in headers.values()):
            return headers
    raise InputError('RAY_JOB_HEADERS is not a JSON object of strings. Write it as {"NAME": "value"}.')
