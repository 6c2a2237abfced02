"""A context is one Jupyter kernel, which runs one piece of code at a time."""

import asyncio
import json
import queue
import time
import uuid
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from jupyter_client.asynchronous import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

Output = dict[str, Any]

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/chart": "chart",
    "e2b/data": "data",
}
KERNEL_DIED = {
    "type": "error",
    "name": "KernelDied",
    "value": "The kernel has ended, perhaps for lack of memory. The next call starts a new one, without its variables.",
    "traceback": "",
}
PYTHON_SETUP = Path(__file__).with_name("python_setup.py")


class NoSuchLanguage(Exception):
    pass


def kernel_for(language: str) -> str:
    specs = KernelSpecManager().get_all_specs()
    names = {spec["spec"]["language"].lower(): name for name, spec in specs.items()}
    if language not in names:
        raise NoSuchLanguage(f"This template runs {', '.join(names)}. Install a Jupyter kernel for {language}.")
    return names[language]


class Context:
    client: AsyncKernelClient

    def __init__(self, language: str | None, cwd: str | None):
        given = (language or "python").strip().lower()
        self.id = str(uuid.uuid4())
        self.language = {"js": "javascript", "ts": "typescript"}.get(given, given)
        self.cwd = cwd or str(Path.cwd())
        self.manager = AsyncKernelManager(kernel_name=kernel_for(self.language), transport="ipc", ip=f"/tmp/.{self.id}")
        self.turn = asyncio.Lock()

    def describe(self) -> Output:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def start(self) -> None:
        await self.manager.start_kernel(cwd=self.cwd)
        self.client = self.manager.client()
        self.client.start_channels(stdin=False, hb=False)
        await self._set_up()

    async def restart(self) -> None:
        await self.manager.interrupt_kernel()
        async with self.turn:
            await self._restart()

    async def close(self) -> None:
        self.client.stop_channels()
        await self.manager.shutdown_kernel(now=True)

    async def run(self, code: str, variables: dict[str, str]) -> AsyncGenerator[Output, None]:
        async with self.turn:
            if not await self.manager.is_alive():
                await self._restart()
            self._run_silently(f"_barista.use_variables({json.dumps(variables)!r})")
            request = self.client.execute(code, allow_stdin=False, stop_on_error=False)
            has_begun = has_ended = False

            async def next_output() -> Output | None:
                nonlocal has_begun, has_ended
                message = await self._next_message(request)
                has_begun = has_begun or not message or message["msg_type"] == "execute_input"
                has_ended = not message or message["content"].get("execution_state") == "idle"
                return output_of(message) if message else KERNEL_DIED

            try:
                while not has_ended:
                    if output := await next_output():
                        yield output
            finally:
                # An interrupt that comes before the code has begun is lost, and the code then runs on.
                while not (has_begun or has_ended):
                    await next_output()
                if not has_ended:
                    await self.manager.interrupt_kernel()
                # Nothing reads the replies, which would otherwise pile up.
                while await self.client.shell_channel.msg_ready():
                    await self.client.get_shell_msg()

    async def _restart(self) -> None:
        await self.manager.restart_kernel(now=True)
        await self._set_up()

    async def _set_up(self) -> None:
        await self.client.wait_for_ready()
        module = f"types.SimpleNamespace(**runpy.run_path({str(PYTHON_SETUP)!r}))"
        self._run_silently(f"import runpy, types; _barista = {module}; del runpy, types")

    def _run_silently(self, python: str) -> None:
        if self.language == "python":
            self.client.execute(python, silent=True, stop_on_error=False)

    async def _next_message(self, request: str) -> Output | None:
        """Gives nothing if the kernel has died."""
        while True:
            try:
                message: Output = await self.client.get_iopub_msg(timeout=0.5)
                if message["parent_header"].get("msg_id") == request:
                    return message
            except queue.Empty:
                if not await self.manager.is_alive():
                    return None


def output_of(message: Output) -> Output | None:
    kind, content = message["msg_type"], message["content"]
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        traceback = "\n".join(content["traceback"])
        return {"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": traceback}
    if kind in ("display_data", "execute_result"):
        known = {FORMATS[mime]: value for mime, value in content["data"].items() if mime in FORMATS}
        extra = {mime: value for mime, value in content["data"].items() if mime not in FORMATS}
        return {"type": "result", "is_main_result": kind == "execute_result", **known, "extra": extra}
    return None
