import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { messageOf } from "../core/errors.js";
import type { Operation } from "../sdk/index.js";
import type { HostCheck } from "../setup/check-host.js";
import { ask } from "./acp-client.js";
import { agentOptions, makeAgentImage } from "./agent-image.js";
import type { Say } from "./main.js";
import { QUESTION, startProvider, telling } from "./provider.js";
import { withTemporaryNode } from "./temporary-node.js";

const OTHER_RUNSC = 'Run "sudo barista setup" for a current runsc, or name one in BARISTA_RUNSC.';

/** A check that failed has been reported, and the later ones depend on it. */
class Reported extends Error {}

/**
 * The save and restore that `barista doctor` does, reported as one HostCheck a line. Its workload
 * is the demo's agent, because an event loop with an open connection is what a faulty runsc ruins.
 */
export async function trial(say: Say, signal: AbortSignal): Promise<void> {
  const report = (result: HostCheck) => say(JSON.stringify(result));
  const check = async <T>(name: string, found: string, fix: string, work: () => Promise<T>) => {
    const result = await work().catch((caught) => {
      report({
        ok: false,
        check: name,
        detail: `${messageOf(caught).replace(/\.?$/, ".")} ${fix}`,
      });
      throw new Reported();
    });
    report({ ok: true, check: name, detail: found });
    return result;
  };

  const provider = await startProvider();
  const doorCode = randomUUID();
  try {
    await withTemporaryNode(async (barista, dir) => {
      const needsSpace = "Check that /var/tmp has 1 GiB free and is not mounted noexec.";
      const instance = await check("create", "an image became an instance", needsSpace, async () =>
        barista.create(await makeAgentImage(join(dir, "image")), agentOptions(provider.port)),
      );
      const { sessionId } = await check("run", "the workload answers", OTHER_RUNSC, async () => {
        inFull(await instance.start());
        await instance.waitUntilReady({ signal, readyTimeoutMs: 60_000 });
        return ask(instance, telling(doorCode));
      });
      await check("pause", "its memory was saved", OTHER_RUNSC, async () => {
        inFull(await instance.pause({ requireMemory: true }));
      });
      await check("resume", "it came back and remembers", OTHER_RUNSC, async () => {
        inFull(await instance.resume({ requireMemory: true }));
        const { text } = await ask(instance, QUESTION, sessionId);
        if (!text.includes(doorCode)) throw new Error("The workload came back without its memory.");
      });
    });
  } catch (caught) {
    if (!(caught instanceof Reported)) throw caught;
  } finally {
    provider.close();
  }
}

function inFull({ kind, degraded }: Operation): void {
  if (degraded) throw new Error(`The ${kind} was degraded: ${degraded}`);
}
