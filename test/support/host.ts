import { execFileSync } from "node:child_process";
import { existsSync, readdirSync, readFileSync } from "node:fs";

function read(path: string) {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}

const list = (dir: string) => (existsSync(dir) ? readdirSync(dir) : []);
const allPids = () => list("/proc").filter((name) => /^\d+$/.test(name));

/** The host processes in an instance's cgroup. */
export function pidsOf(instanceId: string) {
  return allPids()
    .filter((pid) => read(`/proc/${pid}/cgroup`).includes(instanceId))
    .map(Number);
}

/** All that the host holds for an instance, other than files in the data directory. */
export function heldFor(instanceId: string, address = "") {
  const mentions = (text: string) => text.includes(instanceId);
  const routes = address ? execFileSync("ip", ["route", "show", address]).toString().trim() : "";
  return [
    ...pidsOf(instanceId).map((pid) => `process ${pid}`),
    // A mount namespace shows in the processes that hold it, and its disk in the loop devices.
    ...allPids()
      .filter((pid) => mentions(read(`/proc/${pid}/mountinfo`)))
      .map((pid) => `mounts of ${pid}`),
    ...list("/sys/block").filter((name) => mentions(read(`/sys/block/${name}/loop/backing_file`))),
    ...["/run/barista", "/sys/fs/cgroup/barista", "/sys/fs/cgroup/memory/barista"].flatMap((dir) =>
      list(dir)
        .filter(mentions)
        .map((name) => `${dir}/${name}`),
    ),
    ...(routes ? [`route ${routes}`] : []),
  ];
}
