import { readdirSync, readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { run } from "./programs.js";

const sh = (script, options?) => run("sh", ["-c", script], options);

test("a program gets its input, folder and environment, and its output comes back whole", async () => {
  const input = "é".repeat(1 << 20);
  expect((await run("cat", [], { input })) === input).toBe(true);
  expect(await sh('echo "$PWD $WORD"', { cwd: "/", env: { WORD: "a b" } })).toBe("/ a b\n");
  expect(await run("true", [], { input })).toBe("");
});

test("a failure names its cause", async () => {
  await expect(sh("echo why >&2; exit 3")).rejects.toThrow("sh failed: why");
  await expect(sh("exit 3")).rejects.toThrow("it ended with 3");
  await expect(sh("kill -PIPE $$")).rejects.toThrow("it ended with SIGPIPE");
  await expect(run("no-such-program", [])).rejects.toThrow("is not installed");
  await expect(run("echo", ["a\0b"])).rejects.toThrow("NUL");
  await expect(run("yes", [])).rejects.toThrow("it printed too much");
});

test("a program is ended by its deadline or its signal", async () => {
  await expect(run("sleep", ["600"], { timeoutMs: 10 })).rejects.toThrow("did not finish");
  const cancelled = new AbortController();
  const running = run("sleep", ["600"], { signal: cancelled.signal });
  cancelled.abort(new Error("Enough."));
  await expect(running).rejects.toThrow("Enough.");
});

test("many at once leave no descriptor and no zombie", async () => {
  await run("true", []);
  const descriptors = readdirSync("/proc/self/fd").length;
  const numbers = Array.from({ length: 100 }, (_, n) => `${n}`);
  expect(await Promise.all(numbers.map((input) => run("cat", [], { input })))).toEqual(numbers);
  expect(readdirSync("/proc/self/fd")).toHaveLength(descriptors);
  expect(readFileSync(`/proc/self/task/${process.pid}/children`, "utf8")).toBe("");
});
