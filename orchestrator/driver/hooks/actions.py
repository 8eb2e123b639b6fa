"""The requests that each type of hook makes. None follows a redirect, which turns a POST into a GET."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import huggingface_hub as hf  # which loads each name at its first use

from orchestrator.driver.hooks.event import Event
from orchestrator.hub.client import hub_message
from orchestrator.text import counted
from workers.sections import Hook

TIMEOUT_SECONDS = 10
_RETRIES = 2  # of a message. A pause has the Hub client's own number.
_LONGEST_WAIT_SECONDS = 60  # that a webhook may ask for, while other jobs and the pause wait


class HookError(Exception):
    """A hook's failure, whose message holds no webhook's URL and no token."""


def target(hook: Hook) -> str:
    """Returns a webhook's URL, or the name of what to pause."""
    if hook.url_env:
        url = os.environ.get(hook.url_env, "").strip()
        if not url.startswith(("http://", "https://")):
            raise HookError(f"{hook.url_env} is {'no http or https URL' if url else 'not set'}")
        return url
    key, variable = ("space", "SPACE_ID") if hook.type == "pause_space" else ("endpoint", "ENDPOINT_ID")
    if not (name := getattr(hook, key) or os.environ.get(variable)):
        raise HookError(f"{variable} is not set, and the hook names no {key}")
    if not hf.get_token():
        raise HookError("HF_TOKEN is not set")
    return str(name)


def post_webhook(url: str, event: Event) -> None:
    import requests
    from urllib3 import Retry

    retry = Retry(
        _RETRIES,
        allowed_methods=["POST"],
        status_forcelist=[429, *range(500, 600)],
        backoff_factor=2,
        retry_after_max=_LONGEST_WAIT_SECONDS,
        raise_on_status=False,
    )
    # The URL's path is the webhook's secret, and both urllib3's log and requests' errors quote it.
    with requests.Session() as session, _muted("urllib3.connectionpool"), _muted("urllib3.util.retry"):
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        try:
            response = session.post(
                url, json=event.for_webhook(), timeout=TIMEOUT_SECONDS, allow_redirects=False
            )
        except requests.RequestException as error:
            raise HookError(f"the server could not be reached ({type(error).__name__})") from None
    if response.status_code >= 300:
        raise HookError(f"the server answered {response.status_code}")


def _muted(logger: str) -> AbstractContextManager[object]:
    return mock.patch.object(logging.getLogger(logger), "disabled", True)


def pause_space(space: str, events: list[Event], log: Callable[[str], None]) -> None:
    from huggingface_hub import constants  # which reads the environment, once a command has set it

    url = f"{constants.ENDPOINT}/api/spaces/{space}"
    if lines := [event.for_discussion() for event in events if event.is_new]:
        note = {
            "title": f"{counted(len(lines), 'run')} ended",
            "description": "\n\n".join(
                [*lines, "LoRA Orchestrator is pausing this Space, to stop its billing."]
            ),
            "pullRequest": False,
        }
        try:
            _post_to_hub(f"{url}/discussions", json=note, max_retries=_RETRIES)
        except HookError as error:
            log(f"No note was left on {space}: {error}.")
    _post_to_hub(f"{url}/pause")


def pause_endpoint(endpoint: str, events: list[Event], log: Callable[[str], None]) -> None:
    from huggingface_hub import constants

    _post_to_hub(f"{constants.INFERENCE_ENDPOINTS_ENDPOINT}/endpoint/{endpoint}/pause")


PAUSES = {"pause_space": pause_space, "pause_endpoint": pause_endpoint}


def _post_to_hub(url: str, **options: Any) -> None:
    """Posts with the Hub client's retries, which `HfApi.pause_space` and its like do not use."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, http_backoff  # type: ignore[attr-defined]

    options |= {"headers": build_hf_headers(token=True), "timeout": TIMEOUT_SECONDS}
    try:
        with mock.patch.object(constants, "HF_HUB_OFFLINE", False):  # an offline machine is billed too
            response = http_backoff("POST", url, follow_redirects=False, **options)
        hf.hf_raise_for_status(response)
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        raise HookError(hub_message(error, hf.get_token())) from None
    if not response.is_success:
        raise HookError(f"the server answered {response.status_code}")
