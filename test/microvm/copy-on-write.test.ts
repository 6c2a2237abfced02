import { readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { megabytes } from "../support/bulk.js";
import { nodeForFile } from "../support/fixtures.js";
import { runDirOf } from "../support/host.js";
import { runSession } from "../support/session.js";

const node = await nodeForFile({ runtimes: ["microvm"] });

test("forks map their snapshot's very file, and nothing that they or their QEMU do can change it", async () => {
  // Linux has no huge pages at all below 512 MiB.
  const parent = await runSession(node, { resources: { memMib: 640n, diskMib: 64n } });
  const snapshotId = await node.snapshot(parent);
  // With "always", the guest's kernel copies shared pages while it idles.
  const hugePages = await node.sh(parent, "cat /sys/kernel/mm/transparent_hugepage/enabled");
  expect(hugePages).toContain("[madvise]");
  await node.pause(parent);
  const saved = join(node.dataDir, "snapshots", snapshotId, "memory/memory.img");
  const sum = await run("md5sum", [saved]);

  for (const { instanceId } of [await node.fork(snapshotId), await node.fork(snapshotId)]) {
    const qemu = `/proc/${readFileSync(`${runDirOf(instanceId)}/sandbox.pid`, "utf8").trim()}`;
    const mapping = new RegExp(`^\\S+ (\\S+) \\S+ \\S+ ${statSync(saved).ino} `, "gm");
    const modes = [...readFileSync(`${qemu}/maps`, "utf8").matchAll(mapping)].map(
      ([, mode]) => mode,
    );
    expect(modes).toEqual(["rw-p"]);
    const opened = readdirSync(`${qemu}/fd`).map((fd) => readlinkSync(`${qemu}/fd/${fd}`));
    expect([...opened, ...readdirSync(`${qemu}/root`)].filter((it) => /memory/.test(it))).toEqual(
      [],
    );

    await node.sh(instanceId, `${megabytes(20)} >/tmp/large`);
    await node.pause(instanceId);
  }
  expect(await run("md5sum", [saved])).toBe(sum);
});
