"""Puts the tabs together, and serves them with only the routes that the page uses."""

import re
import shutil
from collections.abc import Callable
from importlib import resources

import gradio as gr
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.webui.model_work import ModelMemory
from orchestrator.webui.new_run_tab import NewRunTab
from orchestrator.webui.panels import Updates
from orchestrator.webui.path_policy import PathPolicy
from orchestrator.webui.run_processes import RunProcesses
from orchestrator.webui.runs_tab import RunsTab

_TITLE = "LoRA Orchestrator"
_CONTENT_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_FEATURES_OFF = ("share", "inline", "ssr_mode", "mcp_server", "run_history", "enable_monitoring")
# In place of those of Gradio's that are too faint. Text needs a contrast of 4.5:1.
_READABLE_COLOURS = {
    "body_text_color_subdued": "*neutral_600",
    "input_placeholder_color": "*neutral_500",
    "input_placeholder_color_dark": "*neutral_400",
    "checkbox_border_color": "*neutral_500",
    "checkbox_border_color_dark": "*neutral_400",
    "button_cancel_background_fill": "#b91c1c",
    "button_cancel_background_fill_hover": "#991b1b",
    "button_primary_background_fill": "*primary_700",
    "button_primary_background_fill_dark": "*primary_700",
    "button_primary_background_fill_hover": "*primary_800",
    "button_primary_background_fill_hover_dark": "*primary_800",
}
# Some of Gradio's other routes fetch from elsewhere, or run a program on an upload.
_ALLOWED_ROUTES = (
    r"(GET|HEAD) /(config|logout|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+)?",
    r"GET /gradio_api/(startup-events|info|queue/data|heartbeat/\w+|upload_progress)",
    r"(GET|HEAD) /gradio_api/file=/[^/].*",  # an absolute path, since Gradio would fetch a URL
    r"POST /(login|gradio_api/(queue/join|upload))",
)


class RouteGuard:
    """ASGI middleware that refuses every websocket, and every request that is not on the allow list.

    If there are `hosts`, the Host header must be one. Without a login, DNS rebinding would let any site in.
    """

    def __init__(self, app: ASGIApp, hosts: tuple[str, ...]) -> None:
        self._app, self._hosts = app, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message.setdefault("headers", [])
                MutableHeaders(scope=message).append("content-security-policy", _CONTENT_POLICY)
            await send(message)

        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "lifespan" or self._allows(scope):
            await self._app(scope, receive, send_with_policy)
        else:
            await Response(status_code=403)(scope, receive, send)

    def _allows(self, scope: Scope) -> bool:
        host = re.sub(r":\d+$", "", Headers(scope=scope).get("host", ""))
        if self._hosts and host not in self._hosts:
            return False
        return any(re.fullmatch(route, f"{scope['method']} {scope['path']}") for route in _ALLOWED_ROUTES)


def serve(
    policy: PathPolicy, host: str, port: int, login: tuple[str, str] | None
) -> tuple[str, Callable[[], None]]:
    """Starts the server in a thread. Returns its URL, and a function that stops it."""
    address = f"[{host}]" if ":" in host else host
    guard = Middleware(RouteGuard, hosts=() if login else (*_LOOPBACK_NAMES, address))
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    memory = ModelMemory()
    page, templates = _build_page(policy, memory), resources.files(__package__) / "templates"
    page.launch(
        server_name=address,
        server_port=port,
        auth=login,
        app_kwargs={"middleware": [guard]},
        allowed_paths=[str(policy.transfers)],
        max_file_size="2gb",
        theme=theme.set(**_READABLE_COLOURS),
        css=(templates / "page.css").read_text("utf-8"),
        head=f"<script>{(templates / 'follow_log.js').read_text('utf-8')}</script>",
        footer_links=[],
        prevent_thread_lock=True,
        quiet=True,
        **dict.fromkeys(_FEATURES_OFF, False),
    )

    def stop() -> None:
        page.close(verbose=False)
        memory.close()
        shutil.rmtree(policy.transfers, ignore_errors=True)

    return f"http://{address}:{port}", stop


def _build_page(policy: PathPolicy, memory: ModelMemory) -> gr.Blocks:
    processes = RunProcesses(policy)
    with gr.Blocks(title=_TITLE, analytics_enabled=False) as page:
        gr.HTML(f"<h1>{_TITLE}</h1>")
        with gr.Tabs() as tabs:
            with gr.Tab("New run", id="new"):
                new_run = NewRunTab(policy, processes, memory.closing)
            with gr.Tab("Runs", id="runs", render_children=True):
                runs = RunsTab(policy, processes, memory)

        def show_run(name: str) -> Updates:
            return runs.show(name) | {tabs: gr.update(selected="runs")}

        def on_load() -> Updates:
            active = processes.active()
            return show_run(active) if active else runs.show(next(iter(processes.names()), None))

        new_run.bind_events(show_run, [tabs, *runs.outputs])
        runs.bind_events()
        page.load(on_load, None, [tabs, *runs.outputs], show_progress="hidden")
    return page
