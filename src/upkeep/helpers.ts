// Destroys the instances that did a part of other work, and were left behind.
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { SECOND_MS } from "../core/background.js";
import type { Clock } from "../core/clock.js";
import { BUILD_LABEL, VOLUME_LABEL } from "../core/helper-labels.js";
import { EXISTING_STATES } from "../core/states.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf } from "../journal/records.js";

type Needs = Lifecycle & { journal: Journal; clock: Clock };

export function isHelper({ instance: { spec } }: InstanceRecord): boolean {
  return !!spec.process?.bare && [BUILD_LABEL, VOLUME_LABEL].some((label) => label in spec.labels);
}

/** A build ends with its node. Call this before any call is served. */
export function destroyLeftSteps(needs: Needs) {
  return destroyAll(needs, helpersIn(needs, BUILD_LABEL, EXISTING_STATES));
}

/** Its TTL ends a volume's helper whose client has died, but only while it runs. */
export function destroyLeftVolumeHelpers(needs: Needs) {
  const { STOPPED, FAILED, PAUSED } = InstanceState;
  const isLeft = ({ instance: { updatedAt } }: InstanceRecord) =>
    updatedAt && timestampMs(updatedAt) + 60 * SECOND_MS < needs.clock.now();
  return destroyAll(
    needs,
    helpersIn(needs, VOLUME_LABEL, [STOPPED, FAILED, PAUSED]).filter(isLeft),
  );
}

function helpersIn({ journal }: Needs, label: string, states: InstanceState[]) {
  return journal.read
    .instancesMentioning(label, states)
    .filter(({ instance: { spec } }) => spec.process?.bare && label in spec.labels);
}

/** One that is being destroyed already refuses another destroy. */
async function destroyAll({ engine, verbs }: Needs, helpers: InstanceRecord[]): Promise<void> {
  await Promise.allSettled(
    helpers.map((it) => engine.submit(verbs.destroy, { instanceId: idOf(it) })),
  );
}
