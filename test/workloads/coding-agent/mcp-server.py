"""An MCP server on stdio. It notes each call in SQLite, so that a lost or repeated one shows."""
import asyncio
import json
import pathlib
import sqlite3
import sys

calls = sqlite3.connect("/var/tmp/calls.db", isolation_level=None)
calls.executescript("pragma journal_mode=wal; create table calls (tool text)")


async def write_files(files):
    for name, content in files.items():
        path = pathlib.Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(path.write_text, content)
    return f"wrote {len(files)} files"


async def http_get(port, path, times):
    replies = []
    for _ in range(times):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        replies.append((await reader.read()).decode().partition("\r\n\r\n")[2])
        writer.close()
    return "".join(replies)


async def history():
    return " ".join(tool for (tool,) in calls.execute("select tool from calls"))


TOOLS = {tool.__name__: tool for tool in (write_files, http_get, history)}


async def answer(method, params):
    if method == "initialize":
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "workbench", "version": "1"},
        }
    calls.execute("insert into calls values (?)", [params["name"]])
    try:
        text, failed = await TOOLS[params["name"]](**params["arguments"]), False
    except OSError as error:
        text, failed = repr(error), True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


async def main():
    lines = asyncio.StreamReader(limit=1 << 24)
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async for line in lines:
        request = json.loads(line)
        if "id" in request:
            result = await answer(request["method"], request["params"])
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


asyncio.run(main())
