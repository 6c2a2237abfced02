import { setTimeout } from "node:timers/promises";
import { messageOf } from "../core/errors.js";
import { exitCodeFor } from "../core/exit-code.js";
import { isUp } from "../core/states.js";
import type { CommandHandle, InstanceHandle, SpawnOptions } from "../sdk/index.js";
import { endAbandonedAgents, recordAgent } from "./agent-records.js";
import { endAgent, endsSoon } from "./end-agent.js";
import { send } from "./messages.js";
import { Relay } from "./relay.js";
import { TurnLease } from "./turn-lease.js";
import { warn } from "./warn.js";
import { Workspace } from "./workspace.js";

/** How long an exiting bridge waits for its node. */
const PARTING_TIMEOUT_MS = 10_000;

export interface BridgeOptions extends Pick<SpawnOptions, "env" | "workdir" | "user"> {
  answerTimeoutMs: number;
  verbatim?: boolean;
}

/** Runs an agent in an instance for the editor on this process's stdio, and gives the exit code. */
export async function bridge(instance: InstanceHandle, command: string[], options: BridgeOptions) {
  const { env, workdir, user, verbatim, answerTimeoutMs } = options;
  const lease = new TurnLease(instance);
  try {
    await lease.wake();
    await endAbandonedAgents(instance);
    const agent = await instance.spawn(command, { env, workdir, user, letsSleep: true });
    const workspace = verbatim ? undefined : new Workspace(instance, agent.id, workdir);
    const relay = new Relay(agent, lease, workspace, answerTimeoutMs);
    const forget = await recordAgent(instance.id, agent.id);
    return await new Bridge(instance, agent, lease, relay).run(forget);
  } finally {
    await Promise.race([lease.close(), setTimeout(PARTING_TIMEOUT_MS)]);
  }
}

/** The three ways in which a bridge ends: with its agent, with its input, or by a signal. */
class Bridge {
  constructor(
    private readonly instance: InstanceHandle,
    private readonly agent: CommandHandle,
    private readonly lease: TurnLease,
    private readonly relay: Relay,
  ) {}

  async run(onAgentEnded: () => Promise<void>): Promise<number> {
    const ended = this.#afterAgent(onAgentEnded);
    try {
      return await Promise.race([ended, this.#afterInput(ended), this.#afterSignal(ended)]);
    } catch (error) {
      await this.relay.failOpenRequests(messageOf(error));
      throw error;
    }
  }

  async #afterAgent(onEnded: () => Promise<void>): Promise<number> {
    const { agent, relay } = this;
    async function passOnStderr() {
      for await (const chunk of agent.stderr) await send(process.stderr, chunk);
    }
    await Promise.all([relay.fromAgent(), passOnStderr()]);
    const { code } = await agent.wait();
    await onEnded();
    await relay.failOpenRequests(`The agent has exited with code ${code}. Its log may say why.`);
    return code;
  }

  /** The agent gets the end of its input, as a local one would, and may finish what it was asked. */
  async #afterInput(ended: Promise<number>): Promise<number> {
    const { agent, relay } = this;
    await relay.fromEditor();
    return relay.holding(async () => {
      if (await this.#isAsleep()) return 0;
      agent.stdin.end();
      await relay.untilIdle();
      if (!(await endsSoon(agent))) await endAgent(agent);
      return ended;
    });
  }

  async #afterSignal(ended: Promise<number>): Promise<number> {
    const signal = await nextSignal();
    const parting = this.relay.holding(async () => {
      if (!(await this.#isAsleep())) await endAgent(this.agent).then(() => ended);
    });
    const reported = parting.catch((error) =>
      warn(`the agent may still be running. ${messageOf(error)}`),
    );
    await Promise.race([reported, setTimeout(PARTING_TIMEOUT_MS)]);
    return exitCodeFor(signal);
  }

  /** An instance is not woken only to have its agent ended. One that is awake now stays so. */
  async #isAsleep(): Promise<boolean> {
    await this.lease.want(true);
    return !isUp((await this.instance.get()).state);
  }
}

/** The same signal again finds no handler, and ends this process at once. */
function nextSignal(): Promise<NodeJS.Signals> {
  return new Promise((resolve) => {
    for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) process.once(signal, resolve);
    process.stdout.once("error", () => resolve("SIGPIPE"));
  });
}
