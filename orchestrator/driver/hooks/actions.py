"""The requests that each type of hook makes.

`HfApi` is not used: it has no time-out, takes a redirected pause for a success, and sends nothing under
HF_HUB_OFFLINE. Nor is `urllib3.Retry`, whose warnings quote the URL's path, which is a webhook's secret.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import huggingface_hub as hf  # which loads each name at its first use

from orchestrator.driver.hooks.event import Event
from workers.sections import Hook

if TYPE_CHECKING:
    import requests

TIMEOUT_SECONDS = 10
RETRY_SECONDS = (1, 4)


class HookError(Exception):
    """A hook's failure, whose message holds no URL and no token."""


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


def pause_space(space: str, events: list[Event], log: Callable[[str], None]) -> None:
    from huggingface_hub import constants

    url = f"{constants.ENDPOINT}/api/spaces/{space}"
    try:
        if new_events := [event for event in events if event.is_new]:
            _open_discussion(url, new_events)
    except HookError as error:
        log(f"No note was left on {space}: {error}.")
    _hub_request("POST", f"{url}/pause")


def pause_endpoint(endpoint: str, events: list[Event], log: Callable[[str], None]) -> None:
    from huggingface_hub import constants

    _hub_request("POST", f"{constants.INFERENCE_ENDPOINTS_ENDPOINT}/endpoint/{endpoint}/pause")


PAUSES = {"pause_space": pause_space, "pause_endpoint": pause_endpoint}


def _open_discussion(url: str, events: list[Event]) -> None:
    """Says why the Space is paused. An error may quote the data, so only a private Space is told it."""
    private = False
    with suppress(HookError, ValueError):
        private = _hub_request("GET", url).json().get("private") is True
    lines = [event.text if private else event.headline for event in events]
    note = {
        "title": events[0].headline[:200] if len(events) == 1 else f"{len(events)} runs have ended",
        "description": "\n\n".join([*lines, "LoRA Orchestrator is pausing this Space, to stop its billing."]),
        "pullRequest": False,
    }
    _hub_request("POST", f"{url}/discussions", json=note)


def _hub_request(method: str, url: str, **options: Any) -> "requests.Response":
    return send(method, url, headers={"Authorization": f"Bearer {hf.get_token()}"}, **options)


def send(method: str, url: str, **options: Any) -> "requests.Response":
    import requests

    # A redirected POST arrives as a GET, which would pass for a success.
    options |= {"timeout": TIMEOUT_SECONDS, "allow_redirects": False}
    for delay in (0, *RETRY_SECONDS):
        time.sleep(delay)
        try:
            response = requests.request(method, url, **options)
        except requests.RequestException as error:  # whose own message has the URL
            cause = f"the server could not be reached ({type(error).__name__})"
            continue
        if response.status_code < 300:
            return response
        cause = f"the server answered {response.status_code}"
        if response.status_code < 500 and response.status_code != 429:
            break
    raise HookError(cause)
