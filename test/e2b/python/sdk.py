"""Uses E2B's Python SDK, in its sync or its async form, and prints what it sees as JSON."""

import asyncio
import inspect
import json
import sys

import e2b

IS_ASYNC = sys.argv[1] == "async"
Sandbox, Template, Volume = (getattr(e2b, "Async" * IS_ASYNC + name) for name in ("Sandbox", "Template", "Volume"))
seen = {}


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def error_of(call):
    try:
        await done(call())
    except Exception as error:
        return type(error).__name__


async def use_commands(box):
    seen["output"] = (await done(box.commands.run("echo $USER $WORD; cat /built", envs={"WORD": "é"}))).stdout
    seen["failure"] = await error_of(lambda: box.commands.run("exit 3"))
    waiting = await done(box.commands.run("read line; echo got $line", background=True, stdin=True))
    await done(box.commands.send_stdin(waiting.pid, "input\n"))
    seen["background"] = (await done(waiting.wait())).stdout

    printed = []
    size = e2b.PtySize(rows=30, cols=100)
    terminal = await done(box.pty.create(size, **({"on_data": printed.append} if IS_ASYNC else {})))
    await done(box.pty.send_stdin(terminal.pid, b"stty size; exit\n"))
    await done(terminal.wait(**({} if IS_ASYNC else {"on_pty": printed.append})))
    seen["terminal"] = b"30 100" in b"".join(printed)


async def use_files(box):
    events = []
    await done(box.files.make_dir("dir"))
    watch = await done(box.files.watch_dir("dir", **({"on_event": events.append} if IS_ASYNC else {})))
    await done(box.commands.run("touch dir/watched"))
    while not events:
        events.extend([] if IS_ASYNC else watch.get_new_events())
        await asyncio.sleep(0.05)
    await done(watch.stop())
    seen["event"] = [events[0].name, events[0].type.name]
    await done(box.files.write("dir/bytes", bytes(range(256))))
    seen["bytes"] = await done(box.files.read("dir/bytes", format="bytes")) == bytes(range(256))
    seen["listed"] = [it.path for it in await done(box.files.list("dir"))]
    seen["missing"] = await error_of(lambda: box.files.read("missing"))


async def main():
    name = f"python-{sys.argv[1]}"
    recipe = e2b.Template().from_template("base").run_cmd("echo built >/built", user="root")
    await done(Template.build(recipe, name, memory_mb=256))
    volume = await done(Volume.create(name))
    await done(volume.write_file("/given", "in the volume"))

    box = await done(Sandbox.create(name, metadata={"kind": name}, memory_mb=384, volume_mounts={"/data": volume}))
    seen["mounted"] = await done(box.files.read("/data/given"))
    await use_commands(box)
    await use_files(box)

    sleeper = await done(box.commands.run("sleep 1000", background=True, timeout=0))
    await done(sleeper.disconnect())
    await done(box.pause())
    pages = Sandbox.list(e2b.SandboxQuery(metadata={"kind": name}))
    seen["states"] = [it.state.value for it in await done(pages.next_items())]
    box = await done(Sandbox.connect(box.sandbox_id))
    seen["kept"] = [it.pid for it in await done(box.commands.list())] == [sleeper.pid]
    seen["metrics"] = (await done(box.get_metrics()))[-1].mem_total >> 20
    seen["killed"] = [await done(box.kill()), await done(box.is_running())]
    print(json.dumps(seen))


asyncio.run(main())
