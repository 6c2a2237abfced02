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

const isGiven = (limit: number | null | undefined) => limit !== null && limit !== undefined;

export function quotaRequest(options: QuotaOptions) {
  const lifted = QuotaSchema.fields.filter(
    ({ localName }) => options[localName as keyof QuotaOptions] === null,
  );
  // 0 is a limit too, so one that is not given must stay unset.
  const { instances, memMib, diskMib } = options;
  const quota = {
    instances: isGiven(instances) ? wholeNumber("instances", instances) : undefined,
    memMib: isGiven(memMib) ? wholeBigInt("memMib", memMib) : undefined,
    diskMib: isGiven(diskMib) ? wholeBigInt("diskMib", diskMib) : undefined,
  };
  return { quota, unlimited: lifted.map(({ name }) => name) };
}

export function usageRequest({ since, labels, byLabel }: UsageOptions) {
  return { since: timestampOf("since", since), labelSelector: labels, byLabel };
}
