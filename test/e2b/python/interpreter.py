"""Runs code through E2B's Python package for the code interpreter, and prints the results as JSON."""

import asyncio
import json
import sys

from e2b_code_interpreter import AsyncSandbox, Sandbox

box = Sandbox.create()
box.run_code("kept = [3, 1, 4]")
box.pause()
box = Sandbox.connect(box.sandbox_id)
[figure] = box.run_code(sys.argv[1]).results


async def total():
    return (await (await AsyncSandbox.connect(box.sandbox_id)).run_code("sum(kept)")).text


values = [bar.value for bar in figure.chart.elements]
print(json.dumps({"title": figure.chart.title, "values": values, "png": figure.png[:8], "total": asyncio.run(total())}))
box.kill()
