import { BUILD_LABEL } from "../core/helper-labels.js";
import { EXISTING_STATES } from "../core/states.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import { idOf } from "../journal/records.js";

/** A build ends with its node, which may leave the instance of a step. Call this before any call is served. */
export async function destroyLeftSteps({
  journal,
  engine,
  verbs,
}: Lifecycle & { journal: Journal }) {
  const left = journal.read.instancesMentioning(BUILD_LABEL, EXISTING_STATES);
  const steps = left.filter(
    ({ instance: { spec } }) => spec.process?.bare && BUILD_LABEL in spec.labels,
  );
  // One that is being destroyed already refuses another destroy.
  await Promise.allSettled(
    steps.map((it) => engine.submit(verbs.destroy, { instanceId: idOf(it) })),
  );
}
