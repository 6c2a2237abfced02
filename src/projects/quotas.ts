// A quota is checked when something new is admitted. It never refuses a pause, and ends nothing.
import { create } from "@bufbuild/protobuf";
import { BaristaError, invalid } from "../core/errors.js";
import { EXISTING_STATES, HOLDING_STATES } from "../core/states.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  type Quota,
  QuotaSchema,
  type SetQuotaRequest,
} from "../gen/barista/node/v1alpha1/projects_pb.js";
import type { ImageClaim } from "../journal/project-queries.js";
import type { Queries } from "../journal/queries.js";
import { fullBytesOf } from "../journal/records.js";

const MIB = 1 << 20;
const MAX_CAPSULES = 256;

type Resource = Exclude<keyof Quota, `$${string}`>;

const RESOURCES: Record<Resource, { unit: string; advice: string; taken(read: Queries): number }> =
  {
    instances: {
      unit: "instances",
      advice: "Destroy one",
      taken: (read) => sum(EXISTING_STATES, (state) => read.countInstances(state)),
    },
    memMib: {
      unit: "MiB of memory",
      advice: "Pause or stop an instance",
      taken: (read) => sum(read.instances(HOLDING_STATES), (it) => it.instance.resources.memMib),
    },
    diskMib: {
      unit: "MiB of disk",
      advice:
        "Ask for a smaller --disk-mib, remove instances, snapshots, volumes, images or the build cache",
      taken(read) {
        const disks = sum(
          read.scanInstances(EXISTING_STATES),
          (it) => it.instance.resources.diskMib,
        );
        const snapshots = sum(read.scanManifests(), fullBytesOf);
        const images = sum(read.projects.imageClaims(), ({ sizeBytes }) => sizeBytes);
        const volumes = sum(read.projects.volumes(), ({ sizeMib }) => sizeMib);
        const capsules = sum(read.projects.capsules(), (it) => it.totalSizeBytes);
        return disks + volumes + Math.ceil((snapshots + images + capsules) / MIB);
      },
    },
  };

/** Throws unless the project has room for this much more. `elsewhere` is what it has on other nodes. */
export function checkQuota(
  read: Queries,
  project: string,
  resource: Resource,
  more: number | bigint,
  elsewhere = 0,
): void {
  const own = read.of(project);
  const limit = own.projects.quota()[resource];
  if (limit === undefined) return;
  const { unit, advice, taken } = RESOURCES[resource];
  const takenNow = taken(own) + elsewhere;
  if (takenNow + Number(more) <= limit) return;
  throw new BaristaError(
    ErrorReason.RESOURCES_EXHAUSTED,
    `Project ${project} has taken ${takenNow} of its quota of ${limit} ${unit}, and this needs ${more} more. ${advice}, or ask for a larger quota.`,
  );
}

/** For a snapshot or an image, whose size is not known until it is there. */
export function checkDiskIsLeft(read: Queries, project: string): void {
  checkQuota(read, project, "diskMib", 1);
}

export function checkImageFits(read: Queries, { project, digest, sizeBytes }: ImageClaim): void {
  if (!read.of(project).projects.hasImage(digest))
    checkQuota(read, project, "diskMib", Math.ceil(sizeBytes / MIB));
}

export function checkCapsuleFits(read: Queries, project: string, bytes: bigint): void {
  checkQuota(read, project, "diskMib", (bytes >> 20n) + 1n);
  if (read.of(project).projects.capsules().length < MAX_CAPSULES) return;
  const message = `A project has at most ${MAX_CAPSULES} capsules on the node. "barista capsule rm" removes one.`;
  throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
}

export function describeProject(read: Queries) {
  const own = read.of(read.project);
  const { instances, memMib, diskMib } = RESOURCES;
  const taken = {
    instances: instances.taken(own),
    memMib: BigInt(memMib.taken(own)),
    diskMib: BigInt(diskMib.taken(own)),
  };
  return { name: read.project, quota: own.projects.quota(), taken };
}

export function updatedQuota(earlier: Quota, { quota, unlimited }: SetQuotaRequest): Quota {
  const names = QuotaSchema.fields.map(({ name }) => name);
  const unknown = unlimited.find((name) => !names.includes(name));
  if (unknown !== undefined)
    throw invalid(`A quota has no "${unknown}". It has ${names.join(", ")}.`);
  const limits = QuotaSchema.fields
    .filter(({ name }) => !unlimited.includes(name))
    .map(({ localName }) => localName as Resource)
    .map((resource) => [resource, quota?.[resource] ?? earlier[resource]]);
  return create(QuotaSchema, Object.fromEntries(limits));
}

function sum<T>(items: Iterable<T>, amountOf: (item: T) => number | bigint): number {
  let total = 0;
  for (const item of items) total += Number(amountOf(item));
  return total;
}
