import type { CallOptions } from "../client/connection.js";
import { QuotaSchema } from "../gen/barista/node/v1alpha1/projects_pb.js";
import { timestampOf } from "./policy.js";
import { wholeBigInt, wholeNumber } from "./whole-number.js";

/** What is left out stays as it is, and `null` means no limit. */
export interface QuotaOptions extends CallOptions {
  instances?: number | null;
  /** For the instances that run. */
  memMib?: number | null;
  /** For the sizes of all instances' disks, and for the snapshots and the images. */
  diskMib?: number | null;
}

export interface UsageOptions extends CallOptions {
  /** Counts from the start of this day, in UTC. The default is all that the node has kept. */
  since?: Date;
  /** Every pair must match. */
  labels?: Record<string, string>;
  /** Gives a row for each value of this label. The default is one for each project. */
  byLabel?: string;
}

export function quotaRequest(options: QuotaOptions) {
  const lifted = QuotaSchema.fields.filter(
    ({ localName }) => options[localName as keyof QuotaOptions] === null,
  );
  const quota = {
    instances: wholeNumber("instances", options.instances ?? undefined),
    memMib: wholeBigInt("memMib", options.memMib ?? undefined),
    diskMib: wholeBigInt("diskMib", options.diskMib ?? undefined),
  };
  return { quota, unlimited: lifted.map(({ name }) => name) };
}

export function usageRequest({ since, labels, byLabel }: UsageOptions) {
  return { since: timestampOf("since", since), labelSelector: labels, byLabel };
}
