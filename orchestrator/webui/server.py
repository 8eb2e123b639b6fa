"""Puts the tabs together, and serves them with everything off that reaches beyond this machine."""

import os
import re
import shutil
import socket
from collections.abc import Callable
from importlib import resources
from typing import Any

from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_processes import RunProcesses
from workers.errors import InputError

_TITLE = "LoRA Orchestrator"
_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
# Gradio's routes that fetch from elsewhere, or run a program on an upload.
_CLOSED = re.compile(r"/gradio_api/(proxy=|file[=/]\w+:|process_recording|run-history|(undo-)?vibe)")
_OWN_NAMES = ("localhost", "127.0.0.1", "[::1]")


class _Guard:
    """Without a login, a site whose name has been pointed at loopback could otherwise use the page."""

    def __init__(self, app: Any, names: tuple[str, ...]) -> None:
        self._app, self._names = app, names

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def send_with_policy(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"content-security-policy", _POLICY)]
            await send(message)

        if scope["type"] == "http":
            name = re.sub(r":\d+$", "", dict(scope["headers"]).get(b"host", b"").decode("latin-1"))
            if _CLOSED.match(scope["path"]) or (self._names and name not in self._names):
                await send({"type": "http.response.start", "status": 403, "headers": []})
                await send({"type": "http.response.body"})
                return
        await self._app(scope, receive, send_with_policy)


def serve(
    policy: PathPolicy, host: str, port: int, login: tuple[str, str] | None
) -> tuple[str, Callable[[], None]]:
    """The page's address, and what stops it."""
    _check_address(host, port)
    try:
        policy.transfers.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"--output: cannot write to {policy.output} ({error.strerror}). Name another."
        ) from None
    os.environ |= {"GRADIO_TEMP_DIR": str(policy.transfers), "GRADIO_ANALYTICS_ENABLED": "False"}
    import gradio as gr
    from starlette.middleware import Middleware

    address, page = f"[{host}]" if ":" in host else host, _blocks(policy)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    page.launch(
        server_name=address,
        server_port=port,
        auth=login,
        app_kwargs={"middleware": [Middleware(_Guard, names=() if login else (*_OWN_NAMES, address))]},
        allowed_paths=[str(policy.transfers)],
        max_file_size="2gb",
        theme=theme.set(body_text_color_subdued="*neutral_500"),
        css=resources.files(__package__).joinpath("templates/page.css").read_text("utf-8"),
        footer_links=[],
        prevent_thread_lock=True,
        quiet=True,
        **dict.fromkeys(
            ("share", "inline", "ssr_mode", "mcp_server", "run_history", "enable_monitoring"), False
        ),
    )

    def stop() -> None:
        page.close(verbose=False)
        shutil.rmtree(policy.transfers, ignore_errors=True)

    return f"http://{address}:{port}", stop


def _blocks(policy: PathPolicy) -> Any:
    import gradio as gr

    from orchestrator.webui.new_run_tab import NewRun
    from orchestrator.webui.runs_tab import Runs

    jobs = RunProcesses(policy)
    with gr.Blocks(title=_TITLE, analytics_enabled=False) as page:
        gr.HTML(f"<h1>{_TITLE}</h1>")
        with gr.Tabs() as tabs:
            with gr.Tab("New run", id="new"):
                new_run = NewRun(policy, jobs)
            with gr.Tab("Runs", id="runs", render_children=True):
                runs = Runs(policy, jobs)

        def show_run(name: str) -> dict[Any, Any]:
            return runs.show(name) | {tabs: gr.update(selected="runs")}

        def arrive() -> dict[Any, Any]:
            active = jobs.active()
            return show_run(active) if active else runs.show(next(iter(jobs.names()), None))

        new_run.wire(show_run, [tabs, *runs.parts])
        runs.wire()
        page.load(arrive, None, [tabs, *runs.parts], show_progress="hidden")
    return page


def _check_address(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise InputError(
            f"The page cannot listen on {host}:{port} ({cause}). Choose another --port or --host."
        ) from None
