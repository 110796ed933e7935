"""One shop in three frameworks, and a real uvicorn for it."""

import asyncio
import socket
from contextlib import asynccontextmanager
from types import ModuleType

from anew.http import MemoryStore, Once, OnceMiddleware
from tests.support.peers import peer

FRAMEWORKS = ["fastapi", "starlette", "django"]


class Till:
    """`POST /pay` claims as the header `user`, and then charges. Its query says how to reply."""

    def __init__(self, store=None, **options):
        self.once = Once(store=store or MemoryStore(), **options)
        self.charges, self.bodies, self.later, self.steps, self.revoked = 0, [], [], [], set()
        self.gate = asyncio.Event()
        self.gate.set()

    async def admit(self, user):
        if is_known := user not in self.revoked:
            self.key = await self.once.claim(caller=user)
        return is_known

    async def charge(self, body):
        self.charges += 1
        number = self.charges
        self.bodies.append(body)
        await self.gate.wait()
        step = self.steps.pop(0) if self.steps else None
        if isinstance(step, BaseException):
            raise step
        if step:
            await step()
        return b"receipt %d" % number

    async def pay(self, body, query):
        """The status, the headers, and the body or its chunks."""

        async def chunks():
            for _ in range(int(query["chunks"])):
                await asyncio.sleep(0)
                yield content
            if "cut" in query:
                raise KeyError

        content, status = (
            (await self.charge(body)) * int(query.get("times", 1)),
            int(query.get("status", 201)),
        )
        headers = {"Location": "/receipt", "Set-Cookie": "session=secret", "Till-bin": "é"}
        return status, headers, chunks() if "chunks" in query else b"" if status == 204 else content

    def app(self, framework="starlette", inner=(), outer=()):
        app = self._django() if framework == "django" else self._starlette(framework == "fastapi")
        if framework == "fastapi":
            for kind in inner:
                app.add_middleware(kind)
            app.add_middleware(OnceMiddleware, once=self.once)
            inner = ()
        else:
            for kind in inner:
                app = kind(app)
            app = OnceMiddleware(app, once=self.once)
        for kind in outer:
            app = kind(app)
        return app

    def _starlette(self, is_fastapi):
        peer("fastapi")
        from fastapi import Depends, FastAPI, HTTPException, Request
        from starlette.applications import Starlette
        from starlette.background import BackgroundTask
        from starlette.responses import Response, StreamingResponse
        from starlette.routing import Route

        async def admit(request: Request):
            if not await self.admit(request.headers.get("user", "ann")):
                raise HTTPException(401)

        async def pay(request: Request):
            await admit(request)  # In FastAPI this is a second claim, after the dependency's.
            status, headers, body = await self.pay(await request.body(), request.query_params)
            kind = Response if isinstance(body, bytes) else StreamingResponse
            return kind(
                body, status, headers, background=(self.later and BackgroundTask(self.later.pop())) or None
            )

        async def free(request: Request):
            size = sum([len(chunk) async for chunk in request.stream()])
            return StreamingResponse(self.two_parts(size))

        if not is_fastapi:
            return Starlette(
                routes=[Route("/pay", pay, methods=["POST"]), Route("/free", free, methods=["POST"])]
            )
        app = FastAPI()
        app.post("/pay", dependencies=[Depends(admit)])(pay)
        app.post("/free")(free)
        return app

    async def two_parts(self, size):
        yield b"%d" % size
        await self.charge(b"")
        yield b" bytes"

    def _django(self):
        peer("django")
        from django.conf import settings
        from django.core.asgi import get_asgi_application
        from django.http import HttpResponse, StreamingHttpResponse
        from django.urls import path
        from django.views.decorators.http import require_POST

        @require_POST
        async def pay(request):
            if not await self.admit(request.headers.get("user", "ann")):
                return HttpResponse(status=401)
            status, headers, body = await self.pay(request.body, request.GET)
            kind = HttpResponse if isinstance(body, bytes) else StreamingHttpResponse
            return kind(body, status=status, headers=headers)

        async def free(request):
            return StreamingHttpResponse(self.two_parts(len(request.read())))

        if not settings.configured:
            settings.configure()
        urls = ModuleType("urls")
        urls.urlpatterns = [path("pay", pay), path("free", free)]
        settings.ROOT_URLCONF, settings.ALLOWED_HOSTS, settings.LOGGING_CONFIG = urls, ["127.0.0.1"], None
        return get_asgi_application()


@asynccontextmanager
async def uvicorn(app, port=0):
    """Gives the port. At the end the server shuts down gracefully."""
    module = peer("uvicorn")
    server = module.Server(module.Config(app, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([listener])
        try:
            yield listener.getsockname()[1]
        finally:
            for each in server.servers:
                each.close()
            for connection in list(server.server_state.connections):
                connection.shutdown()
            while server.server_state.tasks or server.server_state.connections:  # Its own wait takes 0.1 s.
                await asyncio.sleep(0.001)
            await server.lifespan.shutdown()
