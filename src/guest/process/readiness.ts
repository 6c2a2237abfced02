import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { runToEnd } from "./run-to-end.js";

const PROBE_TIMEOUT_MS = 2000;

/** The verdict of `ready_cmd`. An instance without one is always ready. */
export class Readiness {
  verdict: { ready: boolean; readyCmdExit: number };
  #probe: Promise<void> | undefined;

  constructor(private readonly instance: Bootstrap) {
    this.verdict = { ready: instance.readyCmd.length === 0, readyCmdExit: 0 };
  }

  /** Renews the verdict. Callers that overlap share one run, so probes never pile up. */
  async probe(): Promise<void> {
    const cmd = this.instance.readyCmd;
    if (cmd.length === 0) return;
    this.#probe ??= runToEnd(this.instance, { cmd }, PROBE_TIMEOUT_MS).then(({ exitCode }) => {
      this.verdict = { ready: exitCode === 0, readyCmdExit: exitCode };
      this.#probe = undefined;
    });
    await this.#probe;
  }
}
