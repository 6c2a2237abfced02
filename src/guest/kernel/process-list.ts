import { closeSync, openSync, readdirSync, readlinkSync, readSync } from "node:fs";
import { orNothing, readOrEmpty } from "../errors.js";

const PAGE_BYTES = 4096;
const scratch = Buffer.alloc(2048);

export interface ProcessInfo {
  pid: number;
  name: string;
  isZombie: boolean;
  parent: number;
  group: number;
  session: number;
  threads: number;
  residentBytes: number;
}

export function processIds(): number[] {
  return readdirSync("/proc").map(Number).filter(Boolean);
}

/** At most this many of the ids, evenly spread. */
export function sampleOf(pids: number[], size: number): number[] {
  const step = Math.ceil(pids.length / size);
  return pids.filter((_, n) => n % step === step >> 1);
}

/** Leaves out process 1, the agent, the kernel's own threads, and processes that have ended. */
export function listProcesses(pids = processIds(), beforeEach = () => {}): ProcessInfo[] {
  return pids.flatMap((pid) => {
    beforeEach();
    const stat = orNothing(() => readStat(pid)) ?? "";
    // The name in brackets may itself hold spaces and brackets.
    const nameEnd = stat.lastIndexOf(")");
    const fields = stat.slice(nameEnd + 2).split(" ");
    const [, parent = 0, group = 0, session = 0] = fields.map(Number);
    // A process that is being torn down reports no group.
    if (!(group > 1 && session > 1) || pid === process.pid) return [];
    return {
      pid,
      name: stat.slice(stat.indexOf("(") + 1, nameEnd),
      isZombie: fields[0] === "Z",
      parent,
      group,
      session,
      threads: Number(fields[17]),
      residentBytes: Number(fields[21]) * PAGE_BYTES,
    };
  });
}

/** The links under /proc to what a process has open, each with the path that it names. */
export function openFiles(pid: number): { link: string; path: string }[] {
  const descriptors = orNothing(() => readdirSync(`/proc/${pid}/fd`)) ?? [];
  return ["cwd", "exe", ...descriptors.map((fd) => `fd/${fd}`)].flatMap((name) => {
    const link = `/proc/${pid}/${name}`;
    return orNothing(() => ({ link, path: readlinkSync(link) })) ?? [];
  });
}

export function mappedPaths(pid: number): string[] {
  return readOrEmpty(`/proc/${pid}/maps`).match(/(?<= )\/.*/g) ?? [];
}

/** This takes fewer system calls than readFileSync, and each is slow in an overloaded sandbox. */
function readStat(pid: number): string {
  const fd = openSync(`/proc/${pid}/stat`, "r");
  try {
    return scratch.toString("utf8", 0, readSync(fd, scratch));
  } finally {
    closeSync(fd);
  }
}
