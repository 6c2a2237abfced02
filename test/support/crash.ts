import { once } from "node:events";
import { existsSync, readdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { expect } from "vitest";
import { ALL_STATES } from "../../src/core/states.js";
import {
  InstanceState,
  type Operation,
  SnapshotOrigin,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { MOST_SPARES } from "../../src/runtimes/runsc/spare-launchers.js";
import { diskFilesOf } from "./disks.js";
import { heldFor, launchedBy, parentOf, pidsOf, read, sparesOf, untilTidied } from "./host.js";
import type { TestNode } from "./node.js";
import type { Provided } from "./runtimes.js";

const KILL_SWITCH = fileURLToPath(new URL("kill-switch.mjs", import.meta.url));

/** Restarts the node so that `crashAt` can be used on it. */
export async function armKillSwitch(node: TestNode) {
  const env = { ...node.settings.env, KILL_SWITCH: join(node.dir, "kill-switch") };
  node.settings = { ...node.settings, env, execArgv: ["--import", KILL_SWITCH] };
  await node.restart();
}

/**
 * Submits a request, has the node die at the moment, and starts another. `submit` is then called
 * again, as a client that got no answer would, and the operation is returned once it has ended.
 */
export async function crashAt(node: TestNode, moment: string, submit: () => Promise<Operation>) {
  writeFileSync(join(node.dir, "kill-switch"), moment);
  const died = once(node.process, "exit");
  const ended = await node.settle(submit()).catch(() => undefined);
  if (ended) throw new Error(`The operation never came to "${moment}": ${ended.error?.message}`);
  expect(await died).toEqual([null, "SIGKILL"]);
  await node.launch();
  return node.settle(submit());
}

/** Checks that the host holds for the node exactly what its listings account for. */
export async function expectNoOrphans(node: TestNode, { engine, daemon, runtimes }: Provided) {
  const { nodeId } = await node.api.getNodeInfo({});
  const { instances } = await node.api.listInstances({ states: ALL_STATES.slice(1) });
  const { snapshots } = await node.api.listSnapshots({});
  for (const { snapshot } of (await node.api.listTemplates({})).templates) {
    const isCounted = snapshots.some(({ snapshotId }) => snapshotId === snapshot?.snapshotId);
    if (snapshot && !isCounted) snapshots.push(snapshot);
  }
  const idsOf = (some: typeof instances) => some.map(({ spec }) => spec?.instanceId ?? "");
  const existing = instances.filter(({ state }) => state !== InstanceState.DESTROYED);
  // One that is in standby holds all that it did while it ran.
  const running = instances.filter((it) => it.state === InstanceState.RUNNING || it.standbyUntil);
  const namesIn = (folder: string) => {
    const path = join(node.dataDir, folder);
    return existsSync(path) ? readdirSync(path).sort() : [];
  };

  const paused = instances.filter(({ state }) => state === InstanceState.PAUSED);
  for (const id of idsOf(instances.slice(-3))) {
    if (idsOf(running).includes(id)) expect(pidsOf(id)).not.toEqual([]);
    else if (idsOf(paused).includes(id)) await untilTidied(id);
    else expect(heldFor(id)).toEqual([]);
  }
  // Used-up memory is removed just after the operation is DONE.
  const withFiles = snapshots.filter((it) => it.sizeBytes > 0n).map((it) => it.snapshotId);
  await expect.poll(() => namesIn("snapshots"), { timeout: 30_000 }).toEqual(withFiles.sort());
  expect(namesIn("images").filter((name) => name.startsWith("unfinished-"))).toEqual([]);

  if (engine) {
    const containers = engine.docker("ps", "-aq", `--filter=label=barista.node=${nodeId}`);
    expect(containers.length).toBeLessThanOrEqual(existing.length);
    return;
  }
  expect(idsOf(existing)).toEqual(expect.arrayContaining(namesIn("instances")));
  if (daemon) {
    const ownersOf = (some: { tags?: Record<string, string> }[]) =>
      some.flatMap(({ tags }) => tags?.["barista.instance_id"] ?? []).sort();
    const { vms, volumes } = await daemon.tagged("barista.node_id", nodeId);
    const booted = existing.filter(({ state }) => state !== InstanceState.CREATED);
    expect([ownersOf(vms), ownersOf(volumes)]).toEqual([
      idsOf(booted).sort(),
      idsOf(booted).sort(),
    ]);
    expect(ownersOf(vms.filter(({ state }) => state === "Running"))).toEqual(idsOf(running).sort());
    const copied = snapshots.filter(({ origin }) => origin !== SnapshotOrigin.PAUSE);
    const copies = async () => (await daemon.tagged("barista.node_id", nodeId)).snapshots.length;
    return expect.poll(copies, { timeout: 90_000 }).toBe(copied.length);
  }
  const isVm = runtimes.includes("microvm");
  for (const id of namesIn("instances")) {
    const hasMemory = isVm && idsOf(running).includes(id);
    const known = () => [...diskFilesOf(node, id), ...(hasMemory ? ["base.img"] : [])];
    const others = () => namesIn(`instances/${id}`).filter((name) => !known().includes(name));
    // A merge of the disk's layers may be under way.
    await expect.poll(others, { timeout: 30_000 }).toEqual(hasMemory ? ["memory.img"] : []);
  }
  await expect
    .poll(() => launchedBy(nodeId).sort(), { timeout: 30_000 })
    .toEqual(isVm ? [] : idsOf(running).sort());
  // A spare is this process's own, and so neither left by an earlier one nor half removed.
  const isOwn = (name: string) =>
    parentOf(Number(read(`/run/barista/${name}/reaper.pid`))) === node.process.pid;
  await expect
    .poll(() => sparesOf(nodeId).filter((name) => !isOwn(name)), { timeout: 30_000 })
    .toEqual([]);
  expect(sparesOf(nodeId).length).toBeLessThanOrEqual(MOST_SPARES);
  const routes = await run("ip", ["route", "show", "root", node.subnet]);
  expect(routes.match(/ dev bar/g) ?? []).toHaveLength(running.length);
  const openings = await run("nft", ["list", "set", "inet", `barista_${nodeId}`, "host_ports"]);
  // Openings go with an address, which an instance gets when it first runs.
  const allowed = existing
    .filter(({ state }) => state !== InstanceState.CREATED)
    .flatMap(({ spec }) => spec?.network?.allowHostPorts ?? []);
  expect(openings.match(/\d \. \d+/g) ?? []).toHaveLength(allowed.length);
  // A disk's server has its files open for as long as a loop device or a QEMU has the disk.
  const disks = `${node.dataDir}/instances/*/disk*`;
  const find = 'find /proc/[0-9]*/fd -lname "$0" -printf "%l\\n" 2>/dev/null; true';
  const open = async () => (await run("sh", ["-c", find, disks])).split("\n").filter(Boolean);
  // The node too opens a disk's layers, for a moment, to see whether to merge them.
  const openDisks = async () => new Set((await open()).map(dirname)).size;
  await expect.poll(openDisks, { timeout: 30_000 }).toBe(running.length);
}
