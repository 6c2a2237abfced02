import { type Timestamp, timestampFromDate } from "@bufbuild/protobuf/wkt";
import { invalid } from "../core/errors.js";
import {
  InstancePolicySchema,
  type PortAccess,
  type TtlAction,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { wholeBigInt, wholeNumber } from "./whole-number.js";

const MAX_PORT = 65535;

export interface PortOptions {
  /** A TCP port of the instance. 0 stands for every port that is not listed itself. */
  port: number;
  /** Who needs the token. The default is callers beyond the host's loopback. */
  access?: PortAccess;
  /** Refuses a request while the instance is paused. The default is that it resumes it. */
  neverWakes?: boolean;
}

/** The settings of an instance that can be changed at any time. */
export interface PolicyOptions {
  /** A name to use in place of the id. An empty one means none. */
  name?: string;
  /** How long it may go without a command, a file call or a request. 0 means no limit. */
  ttlSeconds?: number;
  /** What happens when the TTL ends. The default is PAUSE. */
  ttlAction?: TtlAction;
  /** How long a pause keeps the frozen sandbox, for a faster wake. 0 keeps none. The node sets the default. */
  standbySeconds?: number;
  /** A fixed time, which activity does not move. `null` means none. */
  deadline?: Date | null;
  /** What happens at the deadline. The default is PAUSE. */
  deadlineAction?: TtlAction;
  /** All the ports that the node's gateway serves, each with all its settings. The default is none. */
  ports?: (number | PortOptions)[];
  /** Whether a command or a file call resumes it if it is paused. The default is false. */
  wakeOnUse?: boolean;
  /** Whether the TTL restarts while a command runs and the processor is in use. The default is false. */
  awakeWhileBusy?: boolean;
}

/** Changes to single ports, for an update or a fork. They apply after `ports`. */
export interface PortChangeOptions {
  /** Serves these as well. A port that is served already keeps each setting that is left out. */
  publish?: (number | PortOptions)[];
  /** Stops serving these. */
  unpublish?: number[];
}

export function portChanges({ publish = [], unpublish = [] }: PortChangeOptions) {
  const removals = unpublish.map((port) => ({ port: portNumber(port), unpublish: true }));
  return [...removals, ...publish.map(publishedPort)];
}

export function instancePolicy(options: PolicyOptions) {
  const { name, ttlAction, deadlineAction, wakeOnUse, awakeWhileBusy } = options;
  return {
    name,
    ttlSeconds: wholeBigInt("ttlSeconds", options.ttlSeconds),
    ttlAction,
    standbySeconds: wholeNumber("standbySeconds", options.standbySeconds),
    deadline: timestampOf("The deadline", options.deadline),
    deadlineAction,
    ports: options.ports?.map(publishedPort),
    wakeOnUse,
    awakeWhileBusy,
  };
}

/** Names the settings that were given, so that the others stay as they are. */
export function updateMask(options: PolicyOptions) {
  const given = InstancePolicySchema.fields.filter(
    ({ localName }) => options[localName as keyof PolicyOptions] !== undefined,
  );
  return { paths: given.map(({ name }) => name) };
}

export function timestampOf(what: string, time: Date | null | undefined): Timestamp | undefined {
  if (time === null || time === undefined) return undefined;
  if (time instanceof Date && !Number.isNaN(time.getTime())) return timestampFromDate(time);
  throw invalid(`${what} is an invalid Date. Give a valid one, or null for none.`);
}

export function portNumber(port: number): number {
  if (Number.isInteger(port) && port >= 0 && port <= MAX_PORT) return port;
  throw invalid(`${JSON.stringify(port)} is not a port. Give a whole number up to ${MAX_PORT}.`);
}

function publishedPort(given: number | PortOptions) {
  if (typeof given !== "object") return { port: portNumber(given) };
  return { port: portNumber(given.port), access: given.access, neverWakes: given.neverWakes };
}
