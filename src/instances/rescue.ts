import type { GuestChannel } from "../channel/guest-channel.js";
import type { Clock } from "../core/clock.js";
import { BaristaError } from "../core/errors.js";
import { wrongState } from "../core/states.js";
import { Wakeup } from "../core/wakeup.js";
import { withRemedies } from "../engine/remedy.js";
import { ErrorReason, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { Addresses } from "./addresses.js";
import type { Custody } from "./custody.js";
import type { Sandboxes } from "./sandboxes.js";
import { chooseForBoot, untilAgentAnswers } from "./steps/boot.js";
import { Target } from "./target.js";
import type { Engine } from "./verb.js";

/** A copy makes many calls, and each boot takes a second or more. */
const LINGER_MS = 3000;
/** These sandboxes are outside the node's accounts, so that files can be saved from a full host. */
const MAX_AT_ONCE = 8;

interface Needs {
  journal: Journal;
  engine: Engine;
  sandboxes: Sandboxes;
  addresses: Addresses;
  clock: Clock;
  custody: Pick<Custody, "fetchInstance">;
}

interface Rescue {
  channel: Promise<GuestChannel | undefined>;
  readers: number;
  /** How many readers there have been in all. */
  reads: number;
  /** Woken when a reader leaves. */
  left: Wakeup;
}

/**
 * Reads the disks of stopped instances. The guest's file system is not trusted, so only a sandbox may
 * mount it. That sandbox has no workload, the instance stays STOPPED, and any operation ends it.
 */
export class Rescues {
  readonly #open = new Map<string, Rescue>();

  constructor(private readonly needs: Needs) {}

  /** The channel to an agent that has the instance's disk, or nothing if the instance is not STOPPED. */
  async channelTo(instanceId: string, until: AbortSignal): Promise<GuestChannel | undefined> {
    const { journal, engine } = this.needs;
    for (;;) {
      until.throwIfAborted();
      if (journal.read.instance(instanceId).instance.state !== InstanceState.STOPPED)
        return undefined;
      const rescue =
        this.#open.get(instanceId) ??
        (engine.isBusy(instanceId) ? undefined : this.#begin(instanceId));
      if (rescue) {
        rescue.readers++;
        rescue.reads++;
        until.addEventListener("abort", () => {
          rescue.readers--;
          rescue.left.wake();
        });
        const channel = await rescue.channel;
        if (channel) return channel;
      }
      // An operation can be read in the journal a moment before it is begun.
      await journal.commit(() => {});
      await engine.idle(instanceId);
    }
  }

  #begin(instanceId: string): Rescue {
    if (this.#open.size >= MAX_AT_ONCE) {
      const message = `The files of ${MAX_AT_ONCE} stopped instances are being read. Try again in a moment.`;
      throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
    }
    const { engine, journal, sandboxes } = this.needs;
    const target = new Target(instanceId, journal.read, sandboxes);
    const rescue: Rescue = {
      channel: Promise.resolve(undefined),
      readers: 0,
      reads: 0,
      left: new Wakeup(),
    };
    this.#open.set(instanceId, rescue);
    const chore = async (interrupted: AbortSignal) => {
      try {
        const booting = this.#boot(target, interrupted);
        rescue.channel = booting.catch((error) =>
          interrupted.aborted ? undefined : Promise.reject(error),
        );
        await booting;
        await this.#untilUnused(rescue, interrupted);
      } finally {
        this.#open.delete(instanceId);
        await target.release();
      }
    };
    // The readers get a failure to boot, and a sweep gets a sandbox that will not go.
    engine.unlessBusy(instanceId, chore).catch(() => {});
    return rescue;
  }

  async #boot(target: Target, signal: AbortSignal): Promise<GuestChannel> {
    const { journal, addresses } = this.needs;
    const { runtime } = target;
    if (runtime.alwaysStartsWorkload) {
      const message = `The ${runtime.name} runtime cannot read a stopped instance's files. Start the instance first.`;
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    }
    if (!target.record.bootstrap)
      throw wrongState(target.record.instance, "read the files of", ErrorReason.GUEST_UNREACHABLE);
    await this.needs.custody.fetchInstance(target.id, signal);
    await withRemedies(() =>
      journal.commit((tx) => {
        const record = tx.edit(target.id);
        addresses.assign(tx, record);
        chooseForBoot(record, runtime);
      }),
    );
    if (target.record.addressIsNew) await addresses.updateFirewall();
    await target.release();
    const { sandbox } = target;
    const withoutWorkload = { startCmd: [], readyCmd: [], staysUp: true, isRescue: true };
    sandbox.bootstrap = { ...sandbox.bootstrap, ...withoutWorkload };
    // A stopped instance has given its volumes up.
    sandbox.mounts = [];
    await runtime.prepare(sandbox, {}, signal);
    await runtime.go(sandbox, {}, signal);
    await untilAgentAnswers(target.channel, signal);
    return target.channel;
  }

  async #untilUnused(rescue: Rescue, interrupted: AbortSignal): Promise<void> {
    interrupted.addEventListener("abort", rescue.left.wake);
    let reads: number;
    do {
      while (rescue.readers > 0 && !interrupted.aborted) await rescue.left.wait();
      reads = rescue.reads;
      await this.needs.clock.sleep(LINGER_MS, interrupted);
    } while (rescue.reads > reads);
  }
}
