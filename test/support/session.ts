import type { Driver } from "./driver.js";
import { eventually } from "./driver.js";
import { busyboxImage } from "./images.js";

// The secret and the count are shell variables. Each turn appends both to the disk, so the log shows
// whether memory was lost, or run twice, or met a disk that was not its own. It waits with
// `read`, since a `sleep` in each turn would take a quarter of a processor.
const SCRIPT = `secret=$(head -c 16 /dev/urandom | md5sum | cut -c1-32); n=0; trap 'exit 0' TERM
  mkfifo /tmp/silence; exec 3<>/tmp/silence
  while :; do n=$((n+1)); echo $secret $n >>/log; : >/tmp/ready; read -t 0.1 <&3; done`;

export const SESSION = {
  process: { startCmd: ["sh", "-c", SCRIPT], readyCmd: ["test", "-e", "/tmp/ready"] },
  // With one processor, gVisor spends less time in spinning.
  resources: { vcpu: 1, memMib: 128n, diskMib: 64n },
};

/** Hooks that note on the disk each time that they run, and why. */
export const NOTING_HOOKS = {
  preSnapshotCmd: ["sh", "-c", "echo pre $BARISTA_CAUSE >>/hooks"],
  postRestoreCmd: ["sh", "-c", "echo post $BARISTA_CAUSE >>/hooks"],
};

/** Runs a light workload that has a memory to lose. */
export async function runSession(node: Driver, spec = {}, request = {}) {
  const [runtime] = (await node.api.getNodeInfo({})).runtimes;
  const resources = {
    ...SESSION.resources,
    ...(!runtime.capabilities.diskQuota && { diskMib: 0n }),
  };
  return node.run(await busyboxImage(), { ...SESSION, resources, ...spec }, request);
}

/** Takes a snapshot of a running instance: through a pause, where the runtime has no other way. */
export async function capture(node: Driver, id: string, name = "") {
  const [runtime] = (await node.api.getNodeInfo({})).runtimes;
  if (runtime.capabilities.liveCheckpoint) return node.snapshot(id, name);
  await node.pause(id);
  const snapshotId = await node.snapshot(id, name);
  await node.resume(id, { requireMemory: true });
  return snapshotId;
}

/**
 * The secret of each boot that the disk has seen, once the workload has taken a further turn. It
 * throws if a count skips or repeats.
 */
export async function livesOf(node: Driver, id: string) {
  await node.untilReady(id);
  const read = async () => (await node.sh(id, "cat /log")).split("\n");
  const before = await read();
  const lines = await eventually(async () => {
    const now = await read();
    return now.length > before.length && now;
  });
  const counts = new Map<string, number>();
  for (const [secret, count] of lines.map((line) => line.split(" "))) {
    const expected = (counts.get(secret) ?? 0) + 1;
    if (Number(count) !== expected) throw new Error(`${secret} counted ${count}, not ${expected}.`);
    counts.set(secret, expected);
  }
  return [...counts.keys()];
}
