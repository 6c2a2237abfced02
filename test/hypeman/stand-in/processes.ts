import { readdirSync, readFileSync } from "node:fs";
import type { InstanceStats } from "@onkernel/hypeman/resources/instances";

const TICKS_PER_SECOND = 100;

/** A process may end at any moment, and its files with it. */
function read(pid: number, file: string): string {
  try {
    return readFileSync(`/proc/${pid}/${file}`, "utf8");
  } catch {
    return "";
  }
}

/** The fields of a process's `stat`, at the numbers that proc(5) gives them. */
function statOf(pid: number): number[] {
  const afterName = read(pid, "stat").replace(/^.*\) /s, "");
  return [0, 0, 0, ...afterName.split(" ").map(Number)];
}

const sum = (numbers: (number | undefined)[]) =>
  numbers.reduce<number>((total, number) => total + (number ?? 0), 0);

/** A process and all its descendants, parents first. */
export function familyOf(root: number): number[] {
  const all = readdirSync("/proc")
    .map(Number)
    .filter(Boolean)
    .map((pid) => ({ pid, parent: statOf(pid)[4] }));
  const family = [root];
  for (const member of family) {
    family.push(...all.filter(({ parent }) => parent === member).map(({ pid }) => pid));
  }
  return family;
}

/** What a sandbox's processes use. The first of them is in its network namespace. */
export function usageOf(pids: number[]) {
  const stats = pids.map(statOf);
  // gVisor maps the guest's pages into several processes, and Pss counts each page once.
  const kib = pids.map((pid) => Number(/^Pss: +(\d+)/m.exec(read(pid, "smaps_rollup"))?.[1] ?? 0));
  const devices = pids[0] ? read(pids[0], "net/dev") : "";
  const traffic = /eth0: *(.*)/.exec(devices)?.[1]?.split(/ +/).map(Number) ?? [];
  return {
    cpu_seconds: sum(stats.flatMap((stat) => stat.slice(14, 18))) / TICKS_PER_SECOND,
    memory_rss_bytes: sum(kib) * 1024,
    memory_vms_bytes: sum(stats.map((stat) => stat[23])),
    network_rx_bytes: traffic[0] ?? 0,
    network_tx_bytes: traffic[8] ?? 0,
  } satisfies Partial<InstanceStats>;
}
