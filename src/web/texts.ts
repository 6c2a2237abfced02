// How values are written, and how typed ones are read.
import { type Timestamp, timestampDate } from "@bufbuild/protobuf/wkt";
import { ConnectError } from "@connectrpc/connect";
import { secondsIn } from "../core/duration.js";
import { messageOf } from "../core/errors.js";
import { sizeText } from "../core/texts.js";
import { type Instance, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";

const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const idOf = ({ spec }: Instance) => spec?.instanceId ?? "";
export const nameOf = (instance: Instance) => instance.policy?.name || idOf(instance);
export const stateOf = ({ held, state }: Instance) =>
  held ? "held" : InstanceState[state].toLowerCase();
export const timeText = (time: Timestamp | undefined) => time && TIME.format(timestampDate(time));
export const mibText = (mib: bigint | number = 0) => sizeText(BigInt(mib) << 20n);
export const errorText = (error: unknown) =>
  error instanceof ConnectError ? error.rawMessage : messageOf(error);
export const counted = (count: number, what: string) =>
  `${count.toLocaleString()} ${what}${count === 1 ? "" : "s"}`;

export const wordsIn = (text = "") => text.split(/[\s,]+/).filter(Boolean);

/** Empty means 0, which takes the node's default. */
export function numberIn(text = ""): number {
  if (/^\d{0,9}$/.test(text.trim())) return Number(text);
  throw new Error(`"${text}" is not a whole number. Give digits alone.`);
}

export function durationIn(text = ""): number {
  const words = text.trim().toLowerCase();
  const seconds = words === "" || words === "none" ? 0 : secondsIn(words);
  if (seconds !== undefined) return seconds;
  throw new Error(`"${text}" is not a duration. Give one such as 90s or 1h30m.`);
}

/** In the form that `durationIn` reads. */
export function spanText(seconds: bigint): string {
  const amounts = {
    d: seconds / 86_400n,
    h: (seconds / 3600n) % 24n,
    m: (seconds / 60n) % 60n,
    s: seconds % 60n,
  };
  return Object.entries(amounts)
    .map(([unit, amount]) => (amount ? amount + unit : ""))
    .join("");
}

/** An image's name as people type it. */
export const shortImageName = (name: string) =>
  name.replace(/^docker\.io\/(library\/)?/, "").replace(/:latest$/, "");
