// Small things in which the SDK would show a difference from E2B.
import { Sandbox } from "e2b";
import { beforeAll, expect, test } from "vitest";
import { eventually } from "../support/driver.js";
import { pythonImage } from "../support/images.js";
import { e2bNode, failure, sh } from "./support.js";

const { addTemplate } = await e2bNode({ hasBase: false });
await addTemplate("base", await pythonImage());
let sandbox: Sandbox;
beforeAll(async () => {
  sandbox = await Sandbox.create();
});

test("metadata is in the attributes user.e2b.KEY, and those of release 0.1.0 still count", async () => {
  await sandbox.files.write("/tmp/a", "", { metadata: { given: "1" } });
  const program = `import os; print(os.listxattr("/tmp/a")); os.setxattr("/tmp/a", "user.e2b.inside", b"2"); os.setxattr("/tmp/a", "user.old", b"3")`;
  expect(await sh(sandbox, `python -c '${program}'`)).toBe("['user.e2b.given']");
  expect((await sandbox.files.getInfo("/tmp/a")).metadata).toEqual({
    given: "1",
    inside: "2",
    old: "3",
  });
  expect((await sandbox.files.write("/tmp/plain", "")).metadata).toBeUndefined();
});

test("a signed URL is refused in envd's words", async () => {
  const messageAt = async (url: string) => (await (await fetch(url)).json()).message;
  const expired = await sandbox.downloadUrl("/tmp/a", { useSignatureExpiration: -10 });
  expect(await messageAt(expired)).toBe("signature is already expired");
  expect(await messageAt(expired.replace("%2Fa", "%2Fb"))).toBe("invalid signature");
});

test("connecting to a command that has ended gives its exit code", async () => {
  const command = await sandbox.commands.run("exit 4", { background: true });
  await failure(command.wait());
  await expect((await sandbox.commands.connect(command.pid)).wait()).rejects.toMatchObject({
    exitCode: 4,
  });
});

test("a filesystem snapshot has the files, and none of the processes", async () => {
  await sh(sandbox, "echo kept >/kept");
  await sandbox.commands.run("sleep 1000", { background: true, timeoutMs: 0 });
  const { snapshotId } = await sandbox.createSnapshot({ mode: "filesystem" });
  const copy = await Sandbox.create(snapshotId);
  expect([await copy.commands.list(), await copy.files.read("/kept")]).toEqual([[], "kept\n"]);
  expect(await sandbox.commands.list()).toHaveLength(1);
});

test("metrics are a series", async () => {
  const series = await eventually(async () => {
    const samples = await sandbox.getMetrics();
    return samples.length > 1 && samples;
  });
  expect(+series[1].timestamp).toBeGreaterThan(+series[0].timestamp);
});

test("a command whose sandbox is killed says so", async () => {
  const waiting = failure((await sandbox.commands.run("sleep 1000", { background: true })).wait());
  await sandbox.kill();
  expect(await waiting).toMatch(/killed/);
  expect(await waiting).not.toMatch(/timeoutMs/);
});
