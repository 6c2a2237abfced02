import { BaristaError } from "../core/errors.js";
import type { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

/** Another request may take what a remedy has freed. */
const MAX_REMEDIES = 16;

/** A refusal that the node may be able to lift, by work that cannot be done in a transaction. */
export class Remediable extends BaristaError {
  constructor(
    reason: ErrorReason,
    message: string,
    readonly remedy: () => Promise<void>,
  ) {
    super(reason, message);
  }
}

/** Makes the attempt again after each remedy. */
export async function withRemedies<T>(attempt: () => Promise<T>): Promise<T> {
  for (let remedies = 0; ; remedies++) {
    try {
      return await attempt();
    } catch (error) {
      if (!(error instanceof Remediable) || remedies === MAX_REMEDIES) throw error;
      await error.remedy();
    }
  }
}
