"""The HTTP API that E2B's code-interpreter packages call."""

import socket

PORT = 49999
MAX_REQUEST_BYTES = 64 << 20
# The imports below take seconds, and a request that comes meanwhile waits in this socket's queue.
listener = socket.create_server(("", PORT))

import asyncio
import json
from contextlib import aclosing

from aiohttp import web
from kernels import Context, NoSuchLanguage

routes = web.RouteTableDef()
contexts: dict[str, Context] = {}
# For each language, the context of the calls that name none.
defaults: dict[str, Context] = {}
starting = asyncio.Lock()


async def new_context(language: str | None, cwd: str | None = None) -> Context:
    try:
        context = Context(language, cwd)
        await context.start()
    except (NoSuchLanguage, OSError) as error:
        raise web.HTTPBadRequest(text=str(error))
    contexts[context.id] = context
    return context


async def default_context(given: str | None = None) -> Context:
    language = (given or "python").strip().lower()

    async def find_or_start() -> Context:
        async with starting:
            if defaults.get(language) not in contexts.values():
                defaults[language] = await new_context(language)
            return defaults[language]

    # A client that gives up must not leave a kernel half started.
    return await asyncio.shield(find_or_start())


def context_with(id: str) -> Context:
    if id not in contexts:
        raise web.HTTPNotFound(text=f"Context {id} not found")
    return contexts[id]


@routes.get("/health")
async def health(_: web.Request) -> web.Response:
    await default_context()
    return web.json_response("OK")


@routes.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    id = body.get("context_id")
    context = context_with(id) if id else await default_context(body.get("language"))
    response = web.StreamResponse(headers={"content-type": "application/x-ndjson"})
    await response.prepare(request)
    async with aclosing(context.run(body["code"], body.get("env_vars") or {})) as outputs:
        async for output in outputs:
            await response.write(json.dumps(output).encode() + b"\n")
    return response


@routes.post("/contexts")
async def create(request: web.Request) -> web.Response:
    body = await request.json()
    context = await asyncio.shield(new_context(body.get("language"), body.get("cwd")))
    return web.json_response(context.describe())


@routes.get("/contexts")
async def list_all(_: web.Request) -> web.Response:
    await default_context()
    return web.json_response([context.describe() for context in contexts.values()])


@routes.post("/contexts/{id}/restart")
async def restart(request: web.Request) -> web.Response:
    await asyncio.shield(context_with(request.match_info["id"]).restart())
    return web.json_response(None)


@routes.delete("/contexts/{id}")
async def remove(request: web.Request) -> web.Response:
    await asyncio.shield(contexts.pop(context_with(request.match_info["id"]).id).close())
    return web.json_response(None)


app = web.Application(client_max_size=MAX_REQUEST_BYTES)
app.add_routes(routes)
# A client that leaves cancels its handler, which interrupts its code.
web.run_app(app, sock=listener, handler_cancellation=True)
