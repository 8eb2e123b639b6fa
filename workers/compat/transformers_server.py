"""The parts of transformers' server that `serve` runs in its own process. transformers does not export them.

`transformers serve` itself has no key, cannot load an adapter, and tokenizes prompts in its own way.
"""

import itertools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from transformers.cli.serving.utils import CancelOnDisconnect, EventStream, GenerateRunner

__all__ = ["CancelOnDisconnect", "EventStream", "Runner"]

# Is given a request's new tokens and whether it has ended, with its result or its error.
Listener = Callable[[list[int], bool, Any], object]


class Runner(GenerateRunner):  # type: ignore[misc]
    """The server's engine, which takes requests in turn on a thread of its own. This one can be closed."""

    def __init__(self, model: Any) -> None:
        self._listeners: dict[int, Listener] = {}
        self._request_ids, self._has_ended = itertools.count(), threading.Event()
        super().__init__(model, None, self._deliver)

    def start_generating(self, inputs: dict[str, Any], options: dict[str, Any], listener: Listener) -> int:
        """Queues `model.generate(**inputs, **options)`, and returns the request's id."""
        self._listeners[request_id := next(self._request_ids)] = listener
        self.generate(request_id, inputs, options, stream=True)
        return request_id

    def start_calling(self, function: Callable[[], object], listener: Listener) -> int:
        self._listeners[request_id := next(self._request_ids)] = listener
        self.submit(request_id, lambda model, processor: function(), (), stream=False)
        return request_id

    def forget(self, request_id: int) -> None:
        """Stops the request at its next token, if it has not ended."""
        self._listeners.pop(request_id, None)
        self.cancel(request_id)

    def close(self) -> None:
        """Stops all requests, and waits for the thread, which would otherwise hold the model for good."""
        for request_id in list(self._listeners):
            self.forget(request_id)
        self.start_calling(sys.exit, lambda *_: None)
        self._has_ended.wait()
        self.model = None

    def _deliver(self, request_ids: list[int], tokens: list[int], ended: list[tuple[int, Any]]) -> None:
        for request_id, token in zip(request_ids, tokens, strict=True):
            if listener := self._listeners.get(request_id):
                listener([token], False, None)
        for request_id, result in ended:
            if listener := self._listeners.get(request_id):
                listener([], True, result)

    def _process_requests(self) -> None:
        try:
            with suppress(SystemExit):  # from `close`
                super()._process_requests()
        finally:
            self._has_ended.set()
