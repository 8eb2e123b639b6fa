"""A stand-in for Ray's job server on loopback, with the routes that its client calls. It runs nothing."""

import asyncio
import threading

import ray
from aiohttp import web

from tests.support.processes import free_port


class JobServer:
    def __init__(self):
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.ray_version = ray.__version__
        self.requests = []  # each as its method and path, with its headers
        self.submitted, self.uploads = [], []
        self.job = {"status": "RUNNING"}
        self.log = ""
        self.streams = []  # for each connection, the chunks that it sends before it breaks
        self.stalls = False

    def __enter__(self):
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(app)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", self._port).start())
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self):
        await self._closing.wait()
        await self._runner.cleanup()

    async def _answer(self, request):
        self.requests.append((f"{request.method} {request.path}", request.headers))
        if self.stalls:
            await self._closing.wait()
        match request.method, request.path.strip("/").split("/")[1:]:
            case "GET", ["version"]:
                return web.json_response({"ray_version": self.ray_version})
            case "PUT", ["packages", *_]:
                self.uploads.append(await request.read())
                return web.Response()
            case "POST", ["jobs"]:
                self.submitted.append(await request.json())
                return web.json_response(dict.fromkeys(["job_id", "submission_id"], "id"))
            case "GET", ["jobs", name] if name != "missing":
                return web.json_response({"type": "SUBMISSION", "entrypoint": "python"} | self.job)
            case "GET", ["jobs", _, "logs"]:
                return web.json_response({"logs": self.log})
            case "GET", ["jobs", _, "logs", "tail"]:
                return await self._stream(request)
        return web.Response(status=404)

    async def _stream(self, request):
        await (socket := web.WebSocketResponse()).prepare(request)
        for chunk in self.streams.pop(0):
            await socket.send_str(chunk)
        await socket.close()
        if not self.streams:
            self.job = {"status": "FAILED"}
        return socket
