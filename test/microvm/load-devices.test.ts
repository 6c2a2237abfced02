// CI has only QEMU 7.2, so a stand-in for the monitor shows how other releases are asked.
import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { mkdir, mkdtemp, writeFile } from "node:fs/promises";
import { createServer } from "node:net";
import { basename, join } from "node:path";
import { createInterface } from "node:readline";
import { expect, onTestFinished, test } from "vitest";
import { remove } from "../../src/host/files.js";
import { Paths } from "../../src/runtimes/local/paths.js";
import { FD } from "../../src/runtimes/microvm/command-line.js";
import { loadDevices } from "../../src/runtimes/microvm/devices.js";
import { Jail, monitorPath, userFor } from "../../src/runtimes/microvm/jail.js";
import { Monitor } from "../../src/runtimes/microvm/monitor.js";

test.each([
  [7, { uri: `fd:${FD.savedDevices}` }],
  [11, { uri: "file:/devices", state: "saved state" }],
])("QEMU %i is given its saved devices in a way that it takes", async (major, wanted) => {
  const dir = await mkdtemp("/var/tmp/barista-devices-");
  const paths = new Paths(basename(dir), dir);
  const jail = new Jail(paths.runDir("vm"), paths.cgroup("vm"), userFor("0.0.0.0"));
  const inJail = jail.dir.file("jail/devices");
  await mkdir(jail.dir.file("jail"), { recursive: true });
  await writeFile(join(dir, "saved"), "saved state");

  let given: unknown;
  const qemu = createServer(async (socket) => {
    const say = (message: object) => socket.write(`${JSON.stringify(message)}\n`);
    say({ QMP: { version: { qemu: { major, minor: 2, micro: 0 } } } });
    for await (const line of createInterface({ input: socket })) {
      const { uri } = JSON.parse(line).arguments;
      if (uri) {
        given = { uri, state: existsSync(inJail) ? readFileSync(inJail, "utf8") : undefined };
        say({ event: "MIGRATION", data: { status: "completed" } });
      }
      say({ return: {} });
    }
  });
  await once(qemu.listen(monitorPath(jail.dir)), "listening");
  onTestFinished(async () => {
    qemu.close();
    await Promise.all([paths.cleanUp("vm"), remove(dir)]);
  });

  await Monitor.with(monitorPath(jail.dir), undefined, (monitor) =>
    loadDevices(jail, monitor, join(dir, "saved")),
  );
  expect(given).toEqual(wanted);
  expect(existsSync(inJail)).toBe(false);
});
