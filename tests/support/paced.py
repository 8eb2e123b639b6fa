"""A model whose training steps a test can slow down, so that it need not use many steps as a timer."""

from tests.support import tiny


class Paced:
    """Each training micro-batch takes a further half second, until `release`."""

    def __init__(self, llama, folder):
        self._gate = folder / "gate"
        self._gate.touch()
        pause = f"import os, time; time.sleep(0.5 if os.path.exists({str(self._gate)!r}) else 0)"
        self.model = {"name": tiny.break_training(llama, folder / "paced", pause), "trust_remote_code": True}

    def release(self):
        self._gate.unlink()
