"""Maps a function over items on all of this machine's cores, without Ray."""

import pickle
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
from joblib.externals.loky import ProcessPoolExecutor, cpu_count
from joblib.externals.loky.backend.reduction import dumps

Item = TypeVar("Item")
Result = TypeVar("Result")

_ALONE_SECONDS = 2  # shorter work starts no process
_PROCESS_BYTES = 2**30  # for PyTorch, transformers and a tokenizer
_IDLE_SECONDS = 60  # after which a process ends, as it must if this one was killed
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def map_on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yields the results in order. This process does the work until others have imported their libraries.

    The pool is loky's: `multiprocessing` would run the user's script again, or fork a process with threads.
    """
    processes = min(cpu_count(), psutil.virtual_memory().available // _PROCESS_BYTES)
    started = time.monotonic()
    loading: list[Future[None]] = []
    pending: deque[Future[Result]] = deque()
    with ExitStack() as stack:
        for item in items:
            if not loading and processes > 1 and time.monotonic() - started >= _ALONE_SECONDS:
                file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "function")
                file.write_bytes(dumps(function))  # once, since a tokenizer takes megabytes
                options = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
                pool = ProcessPoolExecutor(processes, timeout=_IDLE_SECONDS, env=_ONE_THREAD, **options)
                stack.callback(_kill, pool, loading, pending)
                loading += [pool.submit(_preload, file) for _ in range(processes)]
            if not any(future.done() for future in loading):
                yield function(item)
                continue
            pending.append(pool.submit(_call, file, item))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _kill(pool: ProcessPoolExecutor, *submitted: Iterable[Future[Any]]) -> None:
    """Waits until the pool has passed on each task, since its thread crashes on one that is still queued."""
    while not all(future.running() or future.done() for futures in submitted for future in futures):
        time.sleep(0.01)
    pool.shutdown(kill_workers=True)


@cache
def _load(file: Path) -> Any:
    return pickle.loads(file.read_bytes())


def _preload(file: Path) -> None:
    _load(file)


def _call(file: Path, item: object) -> Any:
    return _load(file)(item)
