"""Where progress is drawn: a terminal, a notebook's cell, or a log."""

import io
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.live import Live

from orchestrator import text

Render = Callable[[], RenderableType]

_REDRAW_SECONDS = 1.0
_CELL_HTML = '<pre style="font-family:monospace;line-height:1.3;white-space:pre;overflow-x:auto">{code}</pre>'


class Screen:
    """A plain log, which takes lines and draws nothing."""

    live = False

    def __init__(self, console: Console) -> None:
        self._console = console

    def start(self) -> None:
        pass

    def stop(self) -> None:
        self._console.quiet = True

    def log(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)


class Silent(Screen):
    """Draws nothing, for a caller who shows the progress elsewhere."""

    live = True

    def __init__(self) -> None:
        super().__init__(text.console(io.StringIO()))


class _Terminal(Screen):
    live = True

    def __init__(self, console: Console, render: Render) -> None:
        super().__init__(console)
        no_redirection: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
        self._live = Live(console=console, get_renderable=render, transient=True, **no_redirection)

    def start(self) -> None:
        self._live.start()

    def stop(self) -> None:
        self._live.stop()
        super().stop()


class _Cell(Screen):
    """A notebook output that is redrawn every second, without widgets. Only logged lines stay at the end."""

    live = True

    def __init__(self, render: Render) -> None:
        super().__init__(text.console(io.StringIO(), width=120))
        self._console.record = True
        self._render = render
        self._lines: list[str] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_drawing, daemon=True)

    def start(self) -> None:
        display = sys.modules["IPython.display"].display
        self._output = display(self._mime_bundle(self._render()), raw=True, display_id=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._output.update(self._mime_bundle(), raw=True)

    def log(self, line: str) -> None:
        self._lines.append(line)

    def _keep_drawing(self) -> None:
        while not self._stopped.wait(_REDRAW_SECONDS):
            self._output.update(self._mime_bundle(self._render()), raw=True)

    def _mime_bundle(self, *below: RenderableType) -> dict[str, str]:
        self._console.file = io.StringIO()
        for part in (*self._lines, *below):
            self._console.print(part)
        plain = self._console.export_text(clear=False)
        html = self._console.export_html(inline_styles=True, code_format=_CELL_HTML)
        return {"text/plain": plain, "text/html": html}


def open_screen(file: TextIO, enabled: bool, render: Render) -> Screen:
    console = text.console(file)
    console.quiet = not enabled
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if enabled and hasattr(shell, "kernel"):
        return _Cell(render)
    if enabled and file.isatty() and not console.is_dumb_terminal:
        return _Terminal(console, render)
    return Screen(console)
