import { readFileSync } from "node:fs";
import { StateFile } from "./state-file.js";

/** Whether the table of connections has an entry that lost its connection while it was being saved. */
export function isTorn(path: string): boolean {
  const file = new StateFile(readFileSync(path), "plain");
  const endpointsOf = (type: string) =>
    file.structs(`pkg/tcpip/stack.${type}`).map((it) => it.field("endpoints"));
  return (
    endpointsOf("endpointsByNIC").some((map) => file.mapValues(map).length === 0) ||
    endpointsOf("multiPortEndpoint").some((slice) => !file.hasFirst(slice))
  );
}
