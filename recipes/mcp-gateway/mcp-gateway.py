#!/usr/bin/env python3
"""Usage: mcp-gateway --config JSON, which returns once the gateway listens, or mcp-gateway pull NAME..."""

import asyncio
import hmac
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, "/opt/mcp-gateway/packages")

PORT = 50005
SETTINGS = Path("/etc/mcp-gateway")
INSTALLED = Path("/opt/mcp-gateway/servers")
LOG = Path("/var/log/mcp-gateway.log")

Server = dict[str, Any]


def install(name: str, options: Server) -> Server:
    """Gives a server's folder, command and variables, and installs it unless that has been done."""
    catalog = json.loads((SETTINGS / "servers.json").read_text())
    repository = re.fullmatch(r"github/(\w[\w.-]*/\w[\w.-]*)", name)
    if not repository and name not in catalog:
        sys.exit(f"There is no MCP server {name} here. Add it to {SETTINGS}/servers.json, or give github/OWNER/REPOSITORY.")
    server = options if repository else catalog[name]
    # An option such as apiKey is the variable API_KEY.
    variables = {re.sub("([A-Z])", r"_\1", key).upper(): value for key, value in options.items()}
    env = {**server.get("envs", {}), **({} if repository else variables)}
    env = {**os.environ, **{key: it if isinstance(it, str) else json.dumps(it) for key, it in env.items()}}
    env.pop("GATEWAY_ACCESS_TOKEN", None)
    folder = INSTALLED / name
    if not (folder / ".installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        clone = f"git clone --depth 1 https://github.com/{repository[1]} ." if repository else ""
        for line in filter(None, [clone, server.get("installCmd")]):
            if subprocess.run(line, shell=True, cwd=folder, env=env).returncode:
                sys.exit(f"{name} could not be installed: {line} has failed.")
        (folder / ".installed").touch()
    return {"command": "sh", "args": ["-c", server["runCmd"]], "cwd": folder, "env": env}


async def serve(servers: dict[str, Server], token: str, ready_fd: int) -> None:
    import uvicorn
    from mcp import ClientSessionGroup, StdioServerParameters, types
    from mcp.server.lowlevel import Server as McpServer
    from starlette.responses import PlainTextResponse

    async with ClientSessionGroup(component_name_hook=lambda tool, _: f"{prefix}-{tool}") as group:
        for name, parameters in servers.items():
            prefix = name.split("/")[-1]
            await group.connect_to_server(StdioServerParameters(**parameters))

        async def list_tools(*_: Any) -> types.ListToolsResult:
            return types.ListToolsResult(tools=[it.model_copy(update={"name": name}) for name, it in group.tools.items()])

        async def call_tool(_: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
            return await group.call_tool(call.name, call.arguments)

        gateway = McpServer("mcp-gateway", on_list_tools=list_tools, on_call_tool=call_tool)
        app = gateway.streamable_http_app(host="0.0.0.0", stateless_http=True)

        async def guarded(scope: Any, receive: Any, send: Any) -> None:
            given = dict(scope.get("headers", [])).get(b"authorization", b"")
            is_allowed = scope["type"] == "lifespan" or hmac.compare_digest(given, f"Bearer {token}".encode())
            await (app if is_allowed else PlainTextResponse("Send the token of getMcpToken().", 401))(scope, receive, send)

        listener = socket.create_server(("", PORT))
        os.write(ready_fd, b"!")
        await uvicorn.Server(uvicorn.Config(guarded, log_level="warning")).serve([listener])


def start(config: dict[str, Server]) -> None:
    token = os.environ["GATEWAY_ACCESS_TOKEN"]
    servers = {name: install(name, options or {}) for name, options in config.items()}
    (SETTINGS / ".token").touch(0o600)
    (SETTINGS / ".token").write_text(token)
    waiting_fd, ready_fd = os.pipe()
    if os.fork() == 0:
        os.setsid()
        # The SDK waits for the end of this command's output.
        log = os.open(LOG, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        for fd in (0, 1, 2):
            os.dup2(log, fd)
        return asyncio.run(serve(servers, token, ready_fd))
    os.close(ready_fd)
    if not os.read(waiting_fd, 1):
        sys.exit(f"A server did not start:\n{LOG.read_text(errors='replace')[-4000:]}")


match sys.argv[1:]:
    case ["--config", config]:
        start(json.loads(config))
    case ["pull", *names]:
        for name in names:
            install(name, {})
    case _:
        sys.exit(__doc__)
