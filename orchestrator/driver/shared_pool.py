"""This process's Ray connection and warm pool. They start when needed, and end with the last session.

Sessions share them, because Ray allows a process one connection, and two pools would starve each other.
"""

import os
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.process import diverted_output

if TYPE_CHECKING:
    from orchestrator.cluster.pool import Pool


class SharedPool:
    def __init__(self) -> None:
        self.run_lock = threading.RLock()  # held for the length of a run
        self._sessions: dict[object, bool] = {}  # each with whether it keeps workers warm
        self._connection = ExitStack()
        self._pool: Pool | None = None
        self._pool_connection: str | None = None
        self._log: Path | None = None

    @property
    def keep_warm(self) -> bool:
        return any(list(self._sessions.values()))

    def acquire(self, keep_warm: bool) -> object:
        """Registers a session, and returns the token to release it with."""
        self._sessions[token := object()] = keep_warm
        return token

    def release(self, token: object) -> None:
        del self._sessions[token]
        with self.run_lock:
            if self._log and not self._sessions:
                # Ray prints what it has held back, which is no use to anyone if the log's folder has gone.
                with diverted_output(self._log if os.access(self._log, os.W_OK) else Path(os.devnull)):
                    self.stop()

    def start(self, address: str | None, log: Path) -> "Pool":
        from orchestrator.cluster import connection as cluster
        from orchestrator.cluster.pool import Pool

        if self._pool_connection != cluster.connection_id():  # the user has shut Ray down since
            self.stop()
        self._log = log
        if self._pool is None:
            self._connection.enter_context(cluster.connect(address))
            self._pool, self._pool_connection = Pool(), cluster.connection_id()
        return self._pool

    def free_a_cpu(self) -> None:
        """Retires the idle groups if they hold every CPU, since Ray Data would then wait for ever."""
        from orchestrator.cluster import connection as cluster

        if self._pool and self._pool_connection == cluster.connection_id() and not cluster.has_a_free_cpu():
            self._pool.drain()

    def stop(self, wait: bool = True) -> None:
        from orchestrator.cluster import connection as cluster

        pool, self._pool, self._log = self._pool, None, None
        with self._connection:
            if pool and self._pool_connection == cluster.connection_id():
                try:
                    if wait:
                        pool.drain()
                finally:
                    pool.kill()


@cache
def shared_pool() -> SharedPool:
    return SharedPool()
