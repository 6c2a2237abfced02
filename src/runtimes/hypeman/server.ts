// What the daemon says about itself.
import { z } from "zod";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { ARCH } from "../../host/machine.js";
import { type Api, hasStatus } from "./api.js";

/** The processor's name in Go, which hypeman and OCI images use. */
export const GO_ARCH = process.arch === "x64" ? "amd64" : process.arch;

const factsSchema = z.object({
  server: z.object({ version: z.string() }),
  host: z.object({ arch: z.string() }),
  default_runtime: z.object({ name: z.string() }),
  runtimes: z.array(z.object({ name: z.string(), available: z.boolean() })),
});

/** Older servers tell nothing. */
export function factsOf(api: Api): Promise<z.infer<typeof factsSchema> | undefined> {
  return api
    .read(factsSchema, "/capabilities")
    .catch((error) => (hasStatus(error, 404) ? undefined : Promise.reject(error)));
}

/** Throws unless the daemon takes this node's token, and no caller without one. */
export async function describeServer(api: Api): Promise<string> {
  // /health passes with any token.
  const [facts, isOpen] = await Promise.all([
    factsOf(api),
    api.servesWithoutToken("/volumes"),
    api.read(z.array(z.unknown()), "/volumes").catch((error) => {
      if (!hasStatus(error, 403, 404, 500)) throw error;
      throw api.unavailable(`cannot be used: ${error.message} Check it, and HYPEMAN_BASE_URL.`);
    }),
  ]);
  if (isOpen) {
    throw api.unavailable(
      "serves callers without a token, so any guest could take over the others. Turn its authentication on.",
    );
  }
  const { url, hypervisor = facts?.default_runtime.name } = api.settings;
  const version = facts?.server.version ?? "of an unknown version";
  return `hypeman ${version} at ${url}, with ${hypervisor ?? "its default hypervisor"}`;
}

/** Names what the daemon would report as a bare 500, or as a guest that dies. */
export async function checkCanRunVms(api: Api): Promise<void> {
  const facts = await factsOf(api);
  if (!facts) return;
  const missing = (message: string) => new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
  if (facts.host.arch !== GO_ARCH) {
    throw missing(
      `hypeman runs on ${facts.host.arch}, and this node's guest agent is for ${ARCH}. Run the node on hypeman's host.`,
    );
  }
  const { hypervisor = facts.default_runtime.name } = api.settings;
  const available = facts.runtimes.filter((it) => it.available).map(({ name }) => name);
  if (available.includes(hypervisor)) return;
  throw missing(
    `hypeman cannot run ${hypervisor} on its host. Start the node with a --hypervisor that it can run: ${available.join(", ") || "there is none"}.`,
  );
}
