// gVisor gives every busy process as much time as the agent, so hundreds of them leave it a few system
// calls a second. Stopping them is its last resort: a shell may see its job stop, and gVisor hangs up
// on a process group if one member exits while another is stopped.

import { constants } from "node:os";
import type { Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { isLinux } from "../kernel/kind.js";
import { libc } from "../kernel/libc.js";
import { processIds, sampleOf } from "../kernel/process-list.js";
import { sendSignal } from "../kernel/signals.js";

const { SIGSTOP, SIGCONT } = constants.signals;
const EVERY_PROCESS = -1;
/** Work that takes the agent longer than this shows that it is starved. */
const STARVED_MS = 1000;
const SAMPLE_SIZE = 5;

/** Stops every other process for one piece of the agent's work, if that needs it. */
export class Standstill {
  #isOn = false;
  #hasDecided = false;

  constructor(
    private readonly kernel: Kernel,
    private readonly workload: number | undefined,
    /** When the work was due. */
    private readonly dueMs: number,
  ) {}

  get isStarved(): boolean {
    return performance.now() - this.dueMs > STARVED_MS;
  }

  /** Linux schedules the agent fairly, so it needs no standstill. */
  readonly beginIfStarved = (): void => {
    if (this.#hasDecided || !this.isStarved || isLinux(this.kernel)) return;
    this.#hasDecided = true;
    if (!this.#isMostlyWorkload()) this.begin();
  };

  /** The workload's group is never stopped, so stopping the rest would not help and risks a hangup. */
  #isMostlyWorkload(): boolean {
    const groups = sampleOf(processIds(), SAMPLE_SIZE).map((pid) => libc.getpgid(pid));
    return groups.filter((group) => group === this.workload).length > SAMPLE_SIZE / 2;
  }

  /** The workload's group goes on, since a hangup would end the session. */
  begin(): void {
    this.#isOn = true;
    sendSignal(EVERY_PROCESS, SIGSTOP);
    if (this.workload) sendSignal(-this.workload, SIGCONT);
  }

  end(): void {
    if (this.#isOn) sendSignal(EVERY_PROCESS, SIGCONT);
    this.#isOn = false;
  }
}
