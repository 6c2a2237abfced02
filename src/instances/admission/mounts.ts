// Which mounts an instance may have, and who may have a volume at one time.
import { posix } from "node:path";
import { Code } from "@connectrpc/connect";
import { BaristaError, invalid, notFound } from "../../core/errors.js";
import { displayName, EXISTING_STATES, HOLDING_STATES } from "../../core/states.js";
import { ErrorReason, InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Mount, Volume } from "../../gen/barista/node/v1alpha1/volumes_pb.js";
import type { Queries } from "../../journal/queries.js";
import { type InstanceRecord, idOf } from "../../journal/records.js";

const MAX_MOUNTS = 16;
const MAX_PATH_BYTES = 1024;
/** The sandbox's own are there. */
const RESERVED = /^\/($|(dev|proc|sys|run\/barista|\.barista[^/]*)(\/|$)|(run|etc)$)/;
/** Paused memory belongs with the files as they are, so a paused writer keeps its volume. */
const WRITING_STATES = [
  ...HOLDING_STATES,
  InstanceState.PAUSED,
  InstanceState.FAILED,
  InstanceState.DESTROYING,
];

export const volumeNameOf = (typed: string) => typed.trim().toLowerCase();

/** `added` come after `earlier`, but one at a path that is taken has that mount's place. `coming` are made with the instance. */
export function checkedMounts(
  read: Queries,
  added: Mount[],
  earlier: Mount[] = [],
  coming: Volume[] = [],
): Mount[] {
  const mounts = [...earlier];
  // An inner mount would be hidden by an outer one that is made after it.
  const given = added.map(normalized).sort((a, b) => (a.path < b.path ? -1 : 1));
  for (const [n, mount] of given.entries()) {
    if (mount.path === given[n - 1]?.path) throw invalid(`Two mounts have the path ${mount.path}.`);
    const at = mounts.findIndex(({ path }) => path === mount.path);
    if (mount.readOnly && mounts[at]?.readOnly === false)
      throw invalid(`The source may be writing in ${mount.path}, so that cannot become read-only.`);
    const inner = mounts.find(({ path }) => path.startsWith(`${mount.path}/`));
    if (inner) throw invalid(`A mount at ${mount.path} would cover the source's at ${inner.path}.`);
    const outer = mounts.find(({ path }) => mount.path.startsWith(`${path}/`));
    if (outer)
      throw invalid(`${mount.path} lies in the mount at ${outer.path}. Choose another path.`);
    mounts.splice(at < 0 ? mounts.length : at, 1, mount);
  }
  if (mounts.length > MAX_MOUNTS) throw invalid(`An instance has at most ${MAX_MOUNTS} mounts.`);
  const names = mounts.flatMap(({ source }) => (source.case === "volume" ? source.value : []));
  for (const [n, name] of names.entries()) {
    if (!coming.some((it) => it.name === name)) requireVolume(read, name);
    if (names.indexOf(name) < n)
      throw invalid(`The volume ${name} is mounted twice. Name it once.`);
  }
  return mounts;
}

function normalized(mount: Mount): Mount {
  const { source } = mount;
  const path = posix.resolve("/", mount.path);
  if (
    !mount.path.startsWith("/") ||
    path.includes("\0") ||
    Buffer.byteLength(path) > MAX_PATH_BYTES
  )
    throw invalid(
      `A mount's path is "${mount.path.slice(0, 100)}", and must be absolute, such as /data.`,
    );
  if (RESERVED.test(path)) throw invalid(`Nothing can be mounted at ${path}. Choose another path.`);
  if (!source.case) throw invalid(`The mount at ${path} names neither a volume nor a host folder.`);
  const value = source.case === "volume" ? volumeNameOf(source.value) : source.value;
  return { ...mount, path, source: { ...source, value } };
}

export function requireVolume(read: Queries, typed: string): Volume {
  const volume = read.projects.findVolume(volumeNameOf(typed));
  if (volume) return volume;
  throw notFound(`There is no volume "${typed.slice(0, 100)}". "barista volume create" makes one.`);
}

export function mountOf({ instance }: InstanceRecord, name: string): Mount | undefined {
  return instance.spec.mounts.find(
    ({ source }) => source.case === "volume" && source.value === name,
  );
}

/** The names of the volumes that the instance mounts, or of those that it may write. */
export function volumesOf(
  { instance }: InstanceRecord,
  which: "all" | "written" = "all",
): string[] {
  return instance.spec.mounts.flatMap(({ source, readOnly }) =>
    source.case === "volume" && (which === "all" || !readOnly) ? source.value : [],
  );
}

/** Whether an instance that writes the volume may have a sandbox. */
export function isBeingWritten(read: Queries, project: string, name: string): boolean {
  const states = WRITING_STATES.filter((it) => it !== InstanceState.PAUSED);
  return read
    .of(project)
    .instancesMentioning(name, states)
    .some((it) => mountOf(it, name)?.readOnly === false);
}

export function usersOf(
  read: Queries,
  { project, name }: Pick<Volume, "project" | "name">,
): InstanceRecord[] {
  return read
    .of(project)
    .instancesMentioning(name, EXISTING_STATES)
    .filter((it) => mountOf(it, name));
}

/** Throws unless an instance with these mounts may be given a sandbox now. A pause's resume need not ask. */
export function checkVolumesAreFree(read: Queries, instanceId: string, mounts: Mount[]): void {
  for (const { source, readOnly } of mounts) {
    if (source.case !== "volume") continue;
    const name = volumeNameOf(source.value);
    for (const other of read.instancesMentioning(name, [
      ...WRITING_STATES,
      InstanceState.CREATING,
    ])) {
      const { state, lineage } = other.instance;
      const mount = idOf(other) !== instanceId && mountOf(other, name);
      // An import may be filling the volume, and any other create does not touch it.
      const theirs =
        state === InstanceState.CREATING
          ? mount && lineage?.sourceCapsuleId && { readOnly: false }
          : mount;
      // A paused reader has a view of its own, which no writer changes.
      const runs = HOLDING_STATES.includes(state);
      if (!theirs || (theirs.readOnly && (readOnly || !runs))) continue;
      const [does, advice] = theirs.readOnly
        ? ["reads", "Pause or stop"]
        : ["writes", "Stop or destroy"];
      throw new BaristaError(
        ErrorReason.UNSPECIFIED,
        `The volume ${name} has one writer or many readers, and ${displayName(other.instance)} ${does} it. ${advice} that first.`,
        { code: Code.FailedPrecondition },
      );
    }
  }
}
