import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { messageOf } from "../core/errors.js";
import { pollUntil } from "../host/processes.js";
import type { Operation } from "../sdk/index.js";
import type { HostCheck } from "../setup/check-host.js";
import type { Say } from "../setup/report.js";
import { ask } from "./acp-client.js";
import { agentCommand, agentOptions, makeAgentImage } from "./agent-image.js";
import { lookUp, startPrivateResolver } from "./host-dns.js";
import { QUESTION, startProvider, telling } from "./provider.js";
import { withTemporaryNode } from "./temporary-node.js";

const OTHER_RUNSC = 'Run "sudo barista setup" for a current runsc, or name one in BARISTA_RUNSC.';
const OTHER_RESOLVER = 'Check /etc/resolv.conf, or name a resolver with "barista serve --dns".';
/** Enough for gVisor under an emulator, where a start takes 15 s. */
const TIMEOUT_MS = 300_000;

/** A check that failed has been reported, and the later ones depend on it. */
class Reported extends Error {}

/**
 * The save and restore that `barista doctor` does, reported as one HostCheck a line. Its workload
 * is the demo's agent, because an event loop with an open connection is what a faulty runsc ruins.
 */
export async function trial(say: Say, signal: AbortSignal): Promise<void> {
  const report = (result: HostCheck) => say(JSON.stringify(result));
  const check = async <T>(
    name: string,
    found: string | ((result: T) => string),
    fix: string,
    work: () => Promise<T>,
  ) => {
    const result = await work().catch((caught) => {
      report({
        ok: false,
        check: name,
        detail: `${messageOf(caught).replace(/\.?$/, ".")} ${fix}`,
      });
      throw new Reported();
    });
    report({ ok: true, check: name, detail: typeof found === "string" ? found : found(result) });
    return result;
  };

  const provider = await startProvider();
  const resolver = await startPrivateResolver();
  const doorCode = randomUUID();
  try {
    await withTemporaryNode(async (barista, dir) => {
      const needsSpace = "Check that /var/tmp has 1 GiB free and is not mounted noexec.";
      // A readiness check has 2 s, in which a slow host does not start Node.js. So the trial asks by itself.
      const options = {
        ...agentOptions(provider.port),
        readyCmd: undefined,
        postRestoreTimeoutMs: TIMEOUT_MS,
      };
      const instance = await check("create", "an image became an instance", needsSpace, async () =>
        barista.create(await makeAgentImage(join(dir, "image")), options),
      );
      const { sessionId } = await check("run", "the workload answers", OTHER_RUNSC, async () => {
        requireNotDegraded(await instance.start());
        await pollUntil("the workload to listen", TIMEOUT_MS, async () => {
          return (await instance.exec(agentCommand("ready"), { signal })).exitCode === 0;
        });
        return ask(instance, telling(doorCode));
      });
      await check("DNS", String, OTHER_RESOLVER, () => lookUp(instance));
      await check("pause", "its memory was saved", OTHER_RUNSC, async () => {
        requireNotDegraded(await instance.pause({ requireMemory: true }));
      });
      await check("resume", "it came back and remembers", OTHER_RUNSC, async () => {
        requireNotDegraded(await instance.resume({ requireMemory: true }));
        const { text } = await ask(instance, QUESTION, sessionId);
        if (!text.includes(doorCode)) throw new Error("The workload came back without its memory.");
      });
    });
  } catch (caught) {
    if (!(caught instanceof Reported)) throw caught;
  } finally {
    provider.close();
    resolver.close();
  }
}

function requireNotDegraded({ kind, degraded }: Operation): void {
  if (degraded) throw new Error(`The ${kind} was degraded: ${degraded}`);
}
