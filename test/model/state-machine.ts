import { InstanceState as State } from "../../src/gen/barista/node/v1alpha1/node_pb.js";

// These rules are written out here, so that a mistake in the node's own tables shows.

const NEXT: Partial<Record<State, State[]>> = {
  [State.UNSPECIFIED]: [State.CREATING, State.STARTING],
  // An import ends at rest.
  [State.CREATING]: [State.CREATED, State.FAILED, State.PAUSED, State.STOPPED],
  [State.CREATED]: [State.STARTING],
  [State.STARTING]: [State.RUNNING, State.FAILED],
  [State.RUNNING]: [State.CHECKPOINTING, State.PAUSING, State.STOPPING],
  [State.CHECKPOINTING]: [State.RUNNING, State.STOPPED, State.FAILED],
  [State.PAUSING]: [State.PAUSED, State.RUNNING, State.STOPPED, State.FAILED],
  [State.PAUSED]: [State.RESUMING],
  [State.RESUMING]: [State.RUNNING, State.PAUSED, State.STOPPED, State.FAILED],
  [State.STOPPING]: [State.STOPPED, State.FAILED],
  [State.STOPPED]: [State.STARTING, State.RESUMING],
  [State.FAILED]: [State.STARTING, State.RESUMING, State.STOPPING],
  [State.DESTROYING]: [State.DESTROYED, State.FAILED],
};

export function isLegal(from: State, to: State): boolean {
  if (to !== State.DESTROYING) return !!NEXT[from]?.includes(to);
  return ![State.UNSPECIFIED, State.DESTROYING, State.DESTROYED].includes(from);
}

/** Every change of state that there is, as the witness counts them. */
export const CHANGES = Object.entries(NEXT).flatMap(([from, next]) =>
  next.map((to) => `${State[Number(from)]} to ${State[to]}`),
);

/** The states that count against the node's memory. */
export const TAKES_MEMORY = new Set([
  State.STARTING,
  State.RUNNING,
  State.CHECKPOINTING,
  State.PAUSING,
  State.RESUMING,
]);
