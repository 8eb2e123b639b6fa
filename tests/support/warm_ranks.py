"""Two ranks that stay up between tests, since starting them takes longer than most of what they run."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe

import torch
from accelerate.state import AcceleratorState

from tests.support.processes import on_ranks


class WarmRanks:
    """Starts on the first call, and again after a crash, which therefore fails only one test."""

    def __init__(self):
        self._launch = None

    def run(self, function, *arguments):
        """Calls function(*arguments) on both ranks, and returns rank 0's result."""
        try:
            if not self._launch:
                self._start()
            for pipe in self._pipes:
                pipe.send((function, arguments))
            return self._receive()[0]
        except BaseException:
            self.stop()
            raise

    def stop(self):
        if not self._launch:
            return
        for pipe in self._pipes:
            pipe.close()
        for pid in [] if self._launch.done() else self._pids:  # they may be stuck in a collective
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._executor.shutdown()
        self._folder.cleanup()
        self._launch = None

    def _start(self):
        self._pipes, their_ends = zip(Pipe(), Pipe(), strict=True)
        self._pids = []
        self._folder = tempfile.TemporaryDirectory()
        self._executor = ThreadPoolExecutor(1)
        self._launch = self._executor.submit(on_ranks, _serve, self._folder.name, their_ends)
        self._pids = self._receive()

    def _receive(self):
        for pipe in self._pipes:
            while not pipe.poll(0.1):
                if self._launch.done():
                    self._launch.result()  # raises the rank's error, with its traceback
        try:
            return [pipe.recv() for pipe in self._pipes]
        except (EOFError, ConnectionError):
            self._launch.result()
            raise


def _serve(pipes):
    pipe = pipes[torch.distributed.get_rank()]
    pipe.send(os.getpid())
    while True:
        function, arguments = pipe.recv()
        AcceleratorState._reset_state()  # a real group has its processes to itself
        pipe.send(function(*arguments))
