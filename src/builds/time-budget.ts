import { createContext, Script } from "node:vm";
import { invalid } from "../core/errors.js";

const BUDGET_MS = 3000;
/** The node does other work between two files, so so much for each costs nothing. */
const FREE_MATCH_MS = 50;
const call = new Script("work()");
const context = createContext();

/** A Dockerfile's variables and wildcards could take for ever to work out, and stall the whole node meanwhile. */
export class TimeBudget {
  #leftMs = BUDGET_MS;

  spend<T>(work: () => T, freeMs = 0): T {
    const beganMs = performance.now();
    try {
      if (this.#leftMs >= 1)
        return call.runInContext(Object.assign(context, { work }), {
          timeout: Math.ceil(this.#leftMs + freeMs),
        });
    } catch (error) {
      // It comes from the other context, so it is no instance of this one's Error.
      if ((error as NodeJS.ErrnoException).code !== "ERR_SCRIPT_EXECUTION_TIMEOUT") throw error;
    } finally {
      this.#leftMs -= Math.max(0, performance.now() - beganMs - freeMs);
    }
    throw invalid(
      "Its variables or patterns take too long to work out. Give it fewer wildcards, or shorter values.",
    );
  }

  spendOnFile<T>(work: () => T): T {
    return this.spend(work, FREE_MATCH_MS);
  }
}
