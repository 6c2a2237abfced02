import { readFileSync, realpathSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Code } from "@connectrpc/connect";
import { expect, test } from "vitest";
import { refusal } from "../support/driver.js";
import { readFile, writeFile } from "../support/files.js";
import { nodeForFile } from "../support/fixtures.js";
import { pidsOf, runDirOf } from "../support/host.js";
import { busyboxImage } from "../support/images.js";

const node = await nodeForFile();

test("a guest's symlinks, setuid files and devices take no effect on the host", async () => {
  const hostFile = join(node.dir, "host-file");
  writeFileSync(hostFile, "the host's");
  const id = await node.run(await busyboxImage());
  await node.sh(
    id,
    `ln -s ${hostFile} /absolute; ln -s ../../../../../../..${hostFile} /relative
     ln -sf ${hostFile} /etc/resolv.conf; cp /bin/busybox /setuid; chmod 4755 /setuid; sync`,
  );
  // This is the host's kernel log. gVisor may refuse to make it, or else to open it.
  expect(
    (await node.exec(id, ["sh", "-c", "mknod /kmsg c 1 11 && head -c 1 /kmsg"])).code,
  ).not.toBe(0);
  for (const link of ["/absolute", "/relative"]) {
    expect((await refusal(readFile(node, id, link))).code).toBe(Code.NotFound);
    expect((await refusal(writeFile(node, id, link, "the guest's"))).code).toBe(Code.NotFound);
  }

  // The disk is mounted only for the sandbox, and there with neither setuid nor devices.
  expect(readFileSync("/proc/self/mountinfo", "utf8")).not.toContain(id);
  const mounts = pidsOf(id)
    .flatMap((pid) => readFileSync(`/proc/${pid}/mountinfo`, "utf8").split("\n"))
    .map((line) => line.split(" "))
    .filter((fields) =>
      new RegExp(`^${realpathSync(runDirOf(id))}/(disk|rootfs)$`).test(fields[4]),
    );
  expect(mounts.length).toBeGreaterThanOrEqual(2);
  for (const fields of mounts) expect(fields[5]).toContain("nosuid,nodev");
  expect(statSync(node.dataDir).mode & 0o777).toBe(0o700);

  // A boot writes /etc/resolv.conf.
  await node.stop(id);
  await node.start(id);
  expect(await node.sh(id, "cat /etc/resolv.conf")).toContain("nameserver");
  expect(readFileSync(hostFile, "utf8")).toBe("the host's");
});
