import { expect, test } from "vitest";
import { runPython } from "./python.js";
import { e2bNode } from "./support.js";

await e2bNode();

test.each(["sync", "async"])("E2B's Python SDK works, %s", async (form) => {
  expect(JSON.parse(await runPython("sdk.py", form))).toEqual({
    mounted: "in the volume",
    output: "user é\nbuilt\n",
    failure: "CommandExitException",
    background: "got input\n",
    terminal: true,
    event: ["watched", "CREATE"],
    bytes: true,
    listed: ["/home/user/dir/bytes", "/home/user/dir/watched"],
    missing: "FileNotFoundException",
    states: ["paused"],
    kept: true,
    metrics: 384,
    killed: [true, false],
  });
});
