import { execFileSync } from "node:child_process";
import { existsSync, readdirSync, readFileSync, readlinkSync } from "node:fs";
import { PROCESS_TITLE } from "../../src/disks/control-files.js";
import { engines } from "./docker.js";
import { eventually } from "./driver.js";
import { dataDirs } from "./node.js";

export function read(path: string) {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}

/** It is NaN for a process that has ended. */
export const parentOf = (pid: number) =>
  Number(/^PPid:\s*(\d+)/m.exec(read(`/proc/${pid}/status`))?.[1]);

const list = (dir: string) => (existsSync(dir) ? readdirSync(dir) : []);
const allPids = () => list("/proc").filter((name) => /^\d+$/.test(name));

/** The ids of an instance's running containers, in the engines that this file started. */
function containersOf(instanceId: string) {
  const filter = `--filter=label=barista.instance=${instanceId}`;
  return [...engines].flatMap((engine) => (engine.isUp ? engine.docker("ps", "-q", filter) : []));
}

/** It outlasts a destroy, which removes the node's own note of the VM. */
const vmIds = new Map<string, string>();

/** hypeman puts a VM's files in a folder named by its id, so its processes name that. */
function vmPidsOf(instanceId: string) {
  for (const dir of dataDirs) {
    const { vmId } = JSON.parse(read(`${dir}/instances/${instanceId}/vm.json`) || "{}");
    if (vmId) vmIds.set(instanceId, vmId);
  }
  const vmId = vmIds.get(instanceId);
  return vmId ? allPids().filter((pid) => read(`/proc/${pid}/cmdline`).includes(`/${vmId}/`)) : [];
}

/** It outlasts a release, so that what a release leaves behind is still traced to its instance. */
const launchersSeen = new Map<string, string>();

/** The names that an instance's run folders and cgroups have, or have had. */
function placesOf(instanceId: string) {
  for (const name of list("/run/barista").filter((it) => it.includes(".launcher-"))) {
    const owner = read(`/run/barista/${name}/instance`);
    if (owner) launchersSeen.set(name, owner);
  }
  const own = [...launchersSeen].filter(([, owner]) => owner === instanceId);
  return [instanceId, ...own.map(([name]) => name)];
}

const PLACE_ROOTS = ["/run/barista", "/sys/fs/cgroup/barista", "/sys/fs/cgroup/memory/barista"];

/** The names of the run folders and cgroups of a node's launchers that no instance has. */
export function sparesOf(nodeId: string) {
  const names = new Set(PLACE_ROOTS.flatMap(list));
  const isSpare = (name: string) => !existsSync(`/run/barista/${name}/instance`);
  return [...names].filter((name) => name.startsWith(`${nodeId}.launcher-`) && isSpare(name));
}

/** The instances that have one of a node's launchers. */
export function launchedBy(nodeId: string) {
  const names = list("/run/barista").filter((name) => name.startsWith(`${nodeId}.launcher-`));
  return names.flatMap((name) => read(`/run/barista/${name}/instance`) || []);
}

/** The host processes in the cgroups that have one of these in their names. */
export function pidsIn(...names: string[]) {
  return allPids()
    .filter((pid) => names.some((name) => read(`/proc/${pid}/cgroup`).includes(name)))
    .map(Number);
}

/** The host processes in an instance's cgroup, or those of its VM under hypeman. */
export function pidsOf(instanceId: string) {
  const inCgroups = pidsIn(...placesOf(instanceId), ...containersOf(instanceId));
  return [...inCgroups, ...vmPidsOf(instanceId).map(Number)];
}

/** The processes that serve an instance's disk to a sandbox. */
export function diskServersOf(instanceId: string) {
  const hasDisk = (pid: string) => {
    try {
      const fds = readdirSync(`/proc/${pid}/fd`);
      return fds.some((fd) => readlinkSync(`/proc/${pid}/fd/${fd}`).includes(instanceId));
    } catch {
      return false;
    }
  };
  return allPids()
    .filter((pid) => read(`/proc/${pid}/comm`) === `${PROCESS_TITLE}\n` && hasDisk(pid))
    .map(Number);
}

/** All that the host holds for an instance, other than its disk and its snapshots. */
export function heldFor(instanceId: string, address = "") {
  const places = placesOf(instanceId);
  const mentions = (text: string) => places.some((name) => text.includes(name));
  const routes = address ? execFileSync("ip", ["route", "show", address]).toString().trim() : "";
  return [
    ...pidsOf(instanceId).map((pid) => `process ${pid}`),
    ...containersOf(instanceId).map((id) => `container ${id}`),
    // A mount namespace shows in the processes that hold it, and a loop device in its disk's server.
    ...allPids()
      .filter((pid) => mentions(read(`/proc/${pid}/mountinfo`)))
      .map((pid) => `mounts of ${pid}`),
    ...diskServersOf(instanceId).map((pid) => `disk server ${pid}`),
    ...PLACE_ROOTS.flatMap((dir) =>
      list(dir)
        .filter(mentions)
        .map((name) => `${dir}/${name}`),
    ),
    ...(routes ? [`route ${routes}`] : []),
  ];
}

/** A pause ends once its sandbox is killed, and the tidying follows. */
export async function untilTidied(instanceId: string, address = "") {
  await eventually(() => heldFor(instanceId, address).length === 0).catch(() => {
    throw new Error(`The host still holds ${heldFor(instanceId, address)}.`);
  });
}

/** The folder from which an instance's sandbox was launched. */
export function runDirOf(instanceId: string) {
  return `/run/barista/${list("/run/barista").find((name) => name.endsWith(instanceId))}`;
}
