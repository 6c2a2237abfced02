import { create, fromBinary } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { BaristaError, invalid } from "../../core/errors.js";
import { displayName } from "../../core/states.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  CreateVolumeRequestSchema,
  DeleteVolumeRequestSchema,
  type Volume,
  VolumeSchema,
} from "../../gen/barista/node/v1alpha1/volumes_pb.js";
import type { Queries } from "../../journal/queries.js";
import { checkQuota } from "../../projects/quotas.js";
import type { VolumeStore } from "../../volumes/volume-store.js";
import { requireVolume, usersOf, volumeNameOf } from "../admission/mounts.js";
import { checkMib } from "../admission/spec-checks.js";
import { defineVerb } from "../verb.js";

const NAME = /^[a-z0-9]([a-z0-9._-]{0,61}[a-z0-9])?$/;
const DEFAULT_MIB = 10_240n;

export function volumeVerbs({ volumes }: { volumes: Pick<VolumeStore, "create" | "remove"> }) {
  const createVolume = defineVerb({
    kind: "create_volume",
    request: CreateVolumeRequestSchema,
    admit(request, { tx: { read } }) {
      Object.assign(request, {
        name: volumeNameOf(request.name),
        sizeMib: request.sizeMib || DEFAULT_MIB,
      });
      checkNewVolume(read, request);
    },
    steps: [
      {
        name: "make-files",
        run: ({ operation: { project }, request: { name, sizeMib }, signal }) =>
          volumes.create({ project, name }, sizeMib, signal),
      },
    ],
    finish({ operation: { project }, request: { name, sizeMib } }, tx) {
      const createdAt = timestampFromMs(tx.nowMs);
      tx.projects.addVolume(create(VolumeSchema, { project, name, sizeMib, createdAt }));
    },
  });

  const deleteVolume = defineVerb({
    kind: "delete_volume",
    request: DeleteVolumeRequestSchema,
    admit(request, { tx }) {
      const volume = requireVolume(tx.read, request.name);
      request.name = volume.name;
      const [user] = usersOf(tx.read, volume);
      if (user) {
        const message = `The volume ${volume.name} is mounted by ${displayName(user.instance)}. Destroy that first.`;
        throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.FailedPrecondition });
      }
      tx.projects.deleteVolume(volume);
    },
    steps: [
      {
        name: "delete-files",
        run: ({ operation: { project }, request: { name } }) => volumes.remove({ project, name }),
      },
    ],
  });

  return { createVolume, deleteVolume };
}

export function checkNewVolume(
  read: Queries,
  { name, sizeMib }: Pick<Volume, "name" | "sizeMib">,
): void {
  if (!NAME.test(name)) {
    throw invalid(
      `"${name.slice(0, 100)}" cannot name a volume. Use up to 63 of a-z, 0-9 and inner dashes, dots and underscores.`,
    );
  }
  checkMib("size_mib", sizeMib);
  const open = openRequests(read);
  if (read.projects.findVolume(name) || open.some((it) => it.name === name)) {
    const message = `There is a volume "${name}" already. Remove it, or choose another name.`;
    throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.AlreadyExists });
  }
  checkQuota(
    read,
    read.project,
    "diskMib",
    open.reduce((sum, it) => sum + it.sizeMib, sizeMib),
  );
}

/** The volumes that are being made or deleted. The two requests have the name in the same field. */
function openRequests(read: Queries) {
  return read
    .of(read.project)
    .openOperations()
    .filter(({ operation }) => operation.kind.endsWith("_volume"))
    .map(({ request }) => fromBinary(CreateVolumeRequestSchema, request));
}
