// What a caller needs a grant for.
import { lookup } from "node:dns/promises";
import { forbidden } from "../core/errors.js";
import type { ImageSource } from "../core/image-source.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { NetworkPolicy } from "../gen/barista/node/v1alpha1/network_pb.js";
import { Grant } from "../gen/barista/node/v1alpha1/projects_pb.js";
import type { Mount } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import { Range } from "../network/range.js";
import { isInternet, touchesWalls } from "../network/walls.js";

/** `what` completes "This caller may not". */
export function requireGrant({ grants }: Caller, grant: Grant, what: string): void {
  if (grants.includes(grant)) return;
  const name = Grant[grant].toLowerCase().replaceAll("_", "-");
  throw forbidden(`This caller may not ${what}. That takes a key made with --grant ${name}.`);
}

export function checkHostPath(caller: Caller, image: string): void {
  const what = `pull "${image}" from the node's own host, as callers on its unix socket may`;
  requireGrant(caller, Grant.HOST_PATHS, what);
}

/** A folder gives its instance root's rights over it, so no grant opens this to a key. */
export function checkHostFolders({ name }: Caller, mounts: Mount[]): void {
  const folder = mounts.find(({ source }) => source.case === "hostPath")?.source.value;
  if (folder === undefined || name === "socket") return;
  throw forbidden(
    `Only callers on the node's unix socket may mount a folder of its host, such as "${folder}". Use a volume.`,
  );
}

/** `subnet` is the range of the node's instances. */
export async function checkOpenings(caller: Caller, network: NetworkPolicy, subnet?: Range) {
  const [port] = network.allowHostPorts;
  if (port) requireGrant(caller, Grant.PRIVATE_NETWORK, `open the host's port ${port}`);
  if (caller.grants.includes(Grant.PRIVATE_NETWORK)) return;
  for (const range of network.allowNets.map(Range.parse)) {
    if (await isInternet(range, subnet)) continue;
    requireGrant(caller, Grant.PRIVATE_NETWORK, `open ${range}, which is not all public`);
  }
}

/** An administrator may have opened a range, and denied a part of it. */
export function checkLifted(caller: Caller, lifted: string[], { allowNets }: NetworkPolicy): void {
  for (const denied of lifted.map(Range.parse)) {
    for (const allowed of allowNets.map(Range.parse)) {
      const overlap = allowed.holds(denied) ? denied : denied.holds(allowed) && allowed;
      // A single address may be the host's own.
      if (overlap && (touchesWalls(overlap) || allowed.size === 1))
        requireGrant(caller, Grant.PRIVATE_NETWORK, `lift the denial that closes ${overlap}`);
    }
  }
}

/** Refuses a source that would have the node read what the caller cannot reach. */
export async function checkImageSource(caller: Caller, source: ImageSource): Promise<void> {
  if (source.kind === "local") return checkHostPath(caller, source.name);
  if (caller.grants.includes(Grant.PRIVATE_NETWORK)) return;
  // A name that the host cannot resolve is reached through its proxy, or not at all.
  const found = await lookup(source.registry.replace(/:\d+$/, ""), { all: true }).catch(() => []);
  for (const { address, family } of found) {
    // Of IPv6, only 2000::/3 is public.
    if (family === 4 ? await isInternet(Range.parse(address)) : /^[23]\w{3}:/.test(address))
      continue;
    const what = `use the registry ${source.registry}, which is not on the public internet`;
    requireGrant(caller, Grant.PRIVATE_NETWORK, what);
  }
}
