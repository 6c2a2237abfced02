import pLimit from "p-limit";
import { ulid } from "ulid";
import { messageOf } from "../core/errors.js";
import type { InstanceHandle, LeaseHandle } from "../sdk/index.js";
import { warn } from "./warn.js";

/** How long a bridge that is killed during a turn still keeps its instance awake. */
const LEASE_SECONDS = 60;

/** A lease that is taken and released as often as there is work. Its calls never overtake each other. */
export class TurnLease {
  readonly #name = `acp-${ulid().toLowerCase()}`;
  readonly #inOrder = pLimit(1);
  #held?: LeaseHandle;
  #isWanted = false;
  #isClosed = false;

  constructor(private readonly instance: InstanceHandle) {}

  /** Holds the lease, and resolves once the instance runs. */
  wake(): Promise<void> {
    this.#isWanted = true;
    return this.#inOrder(async () => {
      // Somebody may have paused the instance in spite of the lease.
      const options = { lease: this.#name, wake: true };
      if (this.#held) await this.instance.keepAwakeFor(LEASE_SECONDS, options);
      else this.#held = await this.instance.keepAwake({ ...options, seconds: LEASE_SECONDS });
    });
  }

  /** Holds or releases the lease, and wakes nothing. A failure is only reported. */
  async want(isWanted: boolean): Promise<void> {
    if (isWanted === this.#isWanted) return;
    this.#isWanted = isWanted;
    await this.#inOrder(() => this.#settle()).catch((error) =>
      warn(`the instance's lease could not be changed. ${messageOf(error)}`),
    );
  }

  /** Releases the lease for good. If that fails, it still expires. */
  async close(): Promise<void> {
    this.#isClosed = true;
    await this.#inOrder(() => this.#settle()).catch(() => {});
  }

  async #settle(): Promise<void> {
    if (this.#isWanted && !this.#isClosed) {
      this.#held ??= await this.instance.keepAwake({ lease: this.#name, seconds: LEASE_SECONDS });
    } else {
      const held = this.#held;
      this.#held = undefined;
      await held?.release();
    }
  }
}
