import { createContext, Script } from "node:vm";
import { invalid } from "../core/errors.js";

const LIMIT_MS = 3000;
const call = new Script("work()");
const context = createContext();

/** A Dockerfile's wildcards become regular expressions, which could take for ever and stall the whole node. */
export function inTime<T>(work: () => T): T {
  try {
    return call.runInContext(Object.assign(context, { work }), { timeout: LIMIT_MS });
  } catch (error) {
    // It comes from the other context, so it is no instance of this one's Error.
    if ((error as NodeJS.ErrnoException).code !== "ERR_SCRIPT_EXECUTION_TIMEOUT") throw error;
    throw invalid("A pattern takes too long to match. Give it fewer wildcards.");
  }
}
