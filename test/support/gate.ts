import { once } from "node:events";
import { connect } from "node:net";
import { eventually } from "./driver.js";

const PORT = 9000;

/** A hook that holds its operation until `openGate`. No command can be run meanwhile, so it listens. */
export const GATE = ["nc", "-l", "-p", String(PORT), "-e", "true"];
export const GATED_CAPTURE = { preSnapshotCmd: GATE, preSnapshotTimeoutMs: 600_000 };

/** Lets the hook of the instance at this address end, as soon as it has begun. */
export function openGate(address: string) {
  return eventually(() =>
    once(connect(PORT, address).resume(), "close").then(
      () => true,
      () => false,
    ),
  );
}
