// The bodies and queries that the control plane takes. An option that is not named here is refused.
import type { IncomingMessage } from "node:http";
import { z } from "zod";
import { invalid } from "../../core/errors.js";
import { notServed } from "../errors.js";

const MAX_BODY_BYTES = 1 << 20;
const DEFAULT_TIMEOUT_SECONDS = 300;
const MAX_METADATA_LENGTH = 4096;
const MAX_FORKS = 20;
const MAX_RULES = 256;
const MAX_PAGE = 100;

export const TextMap = z.record(z.string(), z.string());
const seconds = z.int32().min(0);
const timeout = seconds.default(DEFAULT_TIMEOUT_SECONDS);
const flag = z.boolean().optional();
const memory = z.boolean().default(true);

const Egress = z.strictObject({
  allowOut: z.array(z.string()).max(MAX_RULES).optional(),
  denyOut: z.array(z.string()).max(MAX_RULES).optional(),
  dnsServers: z.array(z.ipv4()).optional(),
  rules: z
    .record(
      z.string(),
      z.array(
        z.strictObject({ transform: z.strictObject({ headers: TextMap.optional() }).optional() }),
      ),
    )
    .optional(),
});

const Network = Egress.extend({
  allowPublicTraffic: flag,
  maskRequestHost: z.string().optional(),
  httpsPorts: z.array(z.int().min(1).max(65_535)).optional(),
});

export const NetworkBody = Egress.extend({ allow_internet_access: flag });
export type NetworkBody = z.infer<typeof NetworkBody>;

export const CreateBody = z.strictObject({
  templateID: z.string().min(1).max(1024),
  timeout,
  cpuCount: z.int32().positive().optional(),
  memoryMB: z.int32().positive().optional(),
  metadata: TextMap.refine(
    (it) => JSON.stringify(it).length <= MAX_METADATA_LENGTH,
    `Give at most ${MAX_METADATA_LENGTH} characters, counted as JSON`,
  ).optional(),
  envVars: TextMap.optional(),
  autoPause: flag,
  autoPauseMemory: flag,
  autoResume: z.strictObject({ enabled: z.boolean() }).optional(),
  allow_internet_access: flag,
  network: Network.optional(),
  /** Every sandbox has an access token, whatever this says. */
  secure: flag,
  volumeMounts: z.array(z.strictObject({ name: z.string(), path: z.string() })).optional(),
  /** The SDK itself starts the servers, by a command. */
  mcp: z.unknown().optional(),
});
export type CreateBody = z.infer<typeof CreateBody>;

export const ConnectBody = z.strictObject({ timeout, memory });
export const PauseBody = z.strictObject({ memory });
export const TimeoutBody = z.strictObject({ timeout: seconds });
export const ForkBody = z.strictObject({
  timeout,
  count: z.int().min(1).max(MAX_FORKS).default(1),
});
export const SnapshotBody = z.strictObject({ name: z.string().optional(), memory });

export const Page = z.strictObject({
  limit: z.coerce.number().int().min(1).max(MAX_PAGE).default(MAX_PAGE),
  nextToken: z.ulid().optional(),
});
export type Page = z.infer<typeof Page>;

export const SandboxQuery = Page.extend({
  metadata: z.string().optional(),
  state: z
    .string()
    .transform((it) => it.split(","))
    .pipe(z.array(z.enum(["running", "paused"])))
    .optional(),
  startedAfter: z.coerce.date().optional(),
  template: z.string().optional(),
  order: z.enum(["asc", "desc"]).default("desc"),
});
export type SandboxQuery = z.infer<typeof SandboxQuery>;

export const SnapshotQuery = Page.extend({
  sandboxID: z.string().optional(),
  name: z.string().optional(),
});
export type SnapshotQuery = z.infer<typeof SnapshotQuery>;

export const MetricsQuery = z.strictObject({
  start: z.coerce.number().default(0),
  end: z.coerce.number().default(Infinity),
});
export type MetricsQuery = z.infer<typeof MetricsQuery>;

/** An empty body counts as an empty object, and a null as something left out. */
export async function readJson(request: IncomingMessage): Promise<unknown> {
  const chunks: Buffer[] = [];
  let sizeBytes = 0;
  // What is beyond the limit is read too, so that the connection stays usable.
  for await (const chunk of request) {
    sizeBytes += chunk.length;
    if (sizeBytes <= MAX_BODY_BYTES) chunks.push(chunk);
  }
  if (sizeBytes > MAX_BODY_BYTES) {
    throw invalid(`The request has more than ${MAX_BODY_BYTES} bytes. Send less.`);
  }
  try {
    return JSON.parse(Buffer.concat(chunks).toString() || "{}", (_, value) => value ?? undefined);
  } catch {
    throw invalid("The request's body is not JSON.");
  }
}

export function parse<T>(schema: z.ZodType<T>, given: unknown): T {
  const { data, error } = schema.safeParse(given);
  const [issue] = error?.issues ?? [];
  if (!issue) return data as T;
  const isUnknown = issue.code === "unrecognized_keys";
  const option = [...issue.path, ...(isUnknown ? issue.keys.slice(0, 1) : [])].join(".");
  if (isUnknown) throw notServed(`the option "${option}"`, "Leave it out.");
  throw invalid(`${option ? `"${option}"` : "The request"} is not valid. ${issue.message}.`);
}
