import { setTimeout } from "node:timers/promises";
import type { Connection } from "../client/connection.js";
import { type Instance, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { findSandbox, idOf, isSandbox } from "./sandbox.js";

const GAP_MS = 5000;
/** An hour's worth. */
const KEPT_SAMPLES = 720;
/** A sandbox's first sample measures its processors over this time. */
const FIRST_GAP_MS = 200;
const MIB = 2 ** 20;

interface Series {
  samples: Sample[];
  reading: { cpuSeconds: number; atMs: number };
}

type Sample = ReturnType<typeof sampleOf>;

/** Samples what each running sandbox uses of the host. */
export class MetricsHistory {
  readonly #series = new Map<string, Series>();
  /** The sandboxes of a fleet's other nodes are followed only once somebody has asked, and while they run. */
  readonly #asked = new Set<string>();

  /** `node` sees every project. */
  constructor(
    readonly node: Connection["rpc"],
    private readonly runningHere: () => Instance[],
    signal: AbortSignal,
  ) {
    const repeat = async () => {
      for (let round = 1; ; round++) {
        await setTimeout(GAP_MS, undefined, { signal, ref: false });
        await this.#sampleAll().catch(() => {});
        if (round % KEPT_SAMPLES === 0) await this.#forgetTheGone().catch(() => {});
      }
    };
    repeat().catch(() => {});
  }

  /** The oldest comes first. A sandbox that runs has at least one. */
  async of(sandbox: Instance): Promise<Sample[]> {
    const samples = () => this.#series.get(idOf(sandbox))?.samples ?? [];
    this.#asked.add(idOf(sandbox));
    if (samples().length === 0 && sandbox.state === InstanceState.RUNNING) {
      await this.#sample(sandbox);
      await setTimeout(FIRST_GAP_MS);
      await this.#sample(sandbox);
    }
    return samples();
  }

  async #sampleAll(): Promise<void> {
    const running = new Map(
      this.runningHere()
        .filter(isSandbox)
        .map((it) => [idOf(it), it]),
    );
    for (const id of this.#asked) {
      const sandbox = running.get(id) ?? (await findSandbox(this, id).catch(() => undefined));
      if (sandbox?.state === InstanceState.RUNNING) running.set(id, sandbox);
      else this.#asked.delete(id);
    }
    for (const sandbox of running.values()) await this.#sample(sandbox).catch(() => {});
  }

  async #sample(sandbox: Instance): Promise<void> {
    const { instances } = await this.node.getStats({ instanceId: idOf(sandbox) });
    const { cpuSeconds = 0, memoryBytes = 0n, disk } = instances[0]?.usage ?? {};
    const reading = { cpuSeconds, atMs: Date.now() };
    const { samples = [], reading: last } = this.#series.get(idOf(sandbox)) ?? {};
    this.#series.set(idOf(sandbox), { samples, reading });
    // A longer gap was a pause.
    if (!last || reading.atMs - last.atMs > 3 * GAP_MS) return;
    const busy = (1000 * (cpuSeconds - last.cpuSeconds)) / Math.max(1, reading.atMs - last.atMs);
    const sample = sampleOf(sandbox, busy, memoryBytes, disk?.allocatedBytes ?? 0n);
    if (samples.push(sample) > KEPT_SAMPLES) samples.shift();
  }

  async #forgetTheGone(): Promise<void> {
    for (const id of this.#series.keys())
      if (!(await findSandbox(this, id))) this.#series.delete(id);
  }
}

function sampleOf(
  { resources }: Instance,
  busyCpus: number,
  memoryBytes: bigint,
  diskBytes: bigint,
) {
  const { vcpu = 1, memMib = 0n, diskMib = 0n } = resources ?? {};
  const timestamp = new Date();
  return {
    timestamp,
    timestampUnix: Math.round(timestamp.getTime() / 1000),
    cpuCount: vcpu,
    cpuUsedPct: Math.min(100, Math.max(0, (100 * busyCpus) / vcpu)),
    memUsed: Number(memoryBytes),
    memTotal: Number(memMib) * MIB,
    memCache: 0,
    diskUsed: Number(diskBytes),
    diskTotal: Number(diskMib) * MIB,
  };
}
