import {
  ErrorReason,
  type Instance,
  InstanceStateSchema,
  type Operation,
  OperationState,
  InstanceState as State,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { BaristaError } from "./errors.js";

/** The state machine: where each verb may begin, and the state that it passes through. */
const transitions = {
  start: { from: [State.CREATED, State.STOPPED, State.FAILED], through: State.STARTING },
  stop: { from: [State.RUNNING, State.FAILED], through: State.STOPPING },
  pause: { from: [State.RUNNING], through: State.PAUSING },
  checkpoint: { from: [State.RUNNING], through: State.CHECKPOINTING },
  resume: { from: [State.PAUSED, State.FAILED], through: State.RESUMING },
  "roll back": { from: [State.PAUSED, State.STOPPED], through: State.RESUMING },
} satisfies Record<string, { from: State[]; through: State }>;

export type Transition = keyof typeof transitions;

export const ALL_STATES = InstanceStateSchema.values.map(({ number }): State => number);

/** The states in which an instance has a sandbox, or is about to. */
export const HOLDING_STATES = [
  State.STARTING,
  State.RUNNING,
  State.CHECKPOINTING,
  State.PAUSING,
  State.RESUMING,
  State.STOPPING,
];

/** The states in which an instance has a disk and no sandbox. */
export const RESTING_STATES = [State.CREATED, State.PAUSED, State.STOPPED];

export const EXISTING_STATES = ALL_STATES.filter((state) => state !== State.DESTROYED);

/** Whether the workload is live. A checkpoint does not interrupt that. */
export function isUp(state: State): boolean {
  return state === State.RUNNING || state === State.CHECKPOINTING;
}

export function isWaking(state: State): boolean {
  return state === State.STARTING || state === State.RESUMING;
}

const nextStep: Partial<Record<State, string>> = {
  [State.CREATED]: "Start it first.",
  [State.STOPPED]: "Start it first.",
  [State.PAUSED]: "Resume it first.",
  [State.FAILED]: "Start it again, or destroy it.",
};

const stepBeforeRollback: typeof nextStep = {
  [State.RUNNING]: "Pause or stop it first.",
  [State.FAILED]: "Stop it first.",
};

/** The state that the verb puts the instance in. It throws if the verb is not legal now. */
export function beginTransition(instance: Instance, verb: Transition): State {
  const { from, through } = transitions[verb];
  if ((from as State[]).includes(instance.state)) return through;
  const isDone = verb === "pause" && instance.state === State.PAUSED;
  const advice = verb === "roll back" ? stepBeforeRollback[instance.state] : undefined;
  throw wrongState(
    instance,
    verb,
    ErrorReason.INVALID_SPEC,
    isDone ? "There is nothing to do." : advice,
  );
}

export function wrongState(
  instance: Instance,
  action: string,
  reason: ErrorReason,
  advice = nextStep[instance.state] ?? "",
): BaristaError {
  const message = `Cannot ${action} ${displayName(instance)}: it is ${State[instance.state]}. ${advice}`;
  return new BaristaError(reason, message.trim(), { state: instance.state });
}

export function heldError(instance: Instance): BaristaError {
  const id = instance.policy?.name || instance.spec?.instanceId;
  const message = `The ${displayName(instance)} is held: its node is lost, and may still be running it. Once you know that it is not, "barista recover ${id}" brings back its last upload.`;
  return new BaristaError(ErrorReason.INSTANCE_HELD, message);
}

export function displayName(instance: Instance): string {
  return `instance ${instance.policy?.name || instance.spec?.instanceId}`;
}

export function hasEnded(operation: Operation): boolean {
  return operation.state === OperationState.DONE || operation.state === OperationState.FAILED;
}
