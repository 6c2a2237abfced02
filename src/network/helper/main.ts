// The network helper does what running sandboxes need of a process while their node is down. It ends
// when the node's next helper takes over, or when the node and all of its links are gone.
// It prints one line when it is at work, which is empty or says what it could not do.
import { once } from "node:events";
import { setTimeout } from "node:timers/promises";
import { messageOf } from "../../core/errors.js";
import { readIfPresent } from "../../host/files.js";
import { kill, pollUntil } from "../../host/processes.js";
import { run } from "../../host/programs.js";
import { linksNamed } from "../links.js";
import { RELAY_PORT } from "../ports.js";
import { relayDns } from "./dns-relay.js";
import { holdLatch, latchHolders } from "./latch.js";
import { HELPER_NAME, type HelperSettings } from "./settings.js";

const CHECK_GAP_MS = 1000;
const TAKEOVER_TIMEOUT_MS = 10_000;

const settings: HelperSettings = JSON.parse(process.argv[2] ?? "");
process.title = HELPER_NAME;
process.stdout.on("error", () => {});
const nodeIsGone = once(process.stdin.resume(), "close").catch(() => {});

const shortfalls: string[] = [];
// The latch comes first, so that there is always one while a helper takes over from another.
try {
  holdLatch(settings);
} catch (error) {
  shortfalls.push(
    `The walls will be open if the host's firewall is flushed. Keeping them closed needs Linux 5.12 and nftables 0.9.9. (${messageOf(error)})`,
  );
}
await endEarlierHelpers().catch((error) =>
  shortfalls.push(`An earlier ${HELPER_NAME} may cut instances off. (${messageOf(error)})`),
);
await relayDns(settings).catch((error) =>
  shortfalls.push(`Instances have no DNS. (${messageOf(error)})`),
);
process.stdout.write(`${shortfalls.join(" ").replaceAll("\n", " ")}\n`);

await nodeIsGone;
while ((await linksNamed(settings.linkPrefix)).length > 0) await setTimeout(CHECK_GAP_MS);
process.exit();

/**
 * An earlier helper may have got only its latch or only its port, so both are looked for. Its latch
 * must not stay, because each takes the mark off, and so no packet passes two.
 */
async function endEarlierHelpers(): Promise<void> {
  // Only one node has the gateway's address, so a helper that listens there is this node's.
  const source = `${settings.gateway}:${RELAY_PORT}`;
  const list = (...flags: string[]) => run("ss", ["-Hlu", ...flags, "src", source]);
  // To name a socket's process, ss reads the descriptors of every process on the host.
  const [listing, holders] = await Promise.all([
    list().then((found) => found && list("--processes")),
    latchHolders(settings),
  ]);
  const listener = Number(new RegExp(`"${HELPER_NAME}",pid=(\\d+)`).exec(listing)?.[1]);
  for (const pid of new Set([listener, ...holders])) {
    const isHelper = (await readIfPresent(`/proc/${pid}/comm`)) === `${HELPER_NAME}\n`;
    if (isHelper && pid !== process.pid) kill(pid);
  }
  // Its sockets close with the last of its threads.
  const isFree = async () => !(await run("ss", ["-Hltu", "src", source]));
  if (listener) await pollUntil("the earlier helper to end", TAKEOVER_TIMEOUT_MS, isFree);
}
