import { Code } from "@connectrpc/connect";
import { BaristaError, invalid } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { ErrorReason, type Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { CallOptions, Connection } from "./connection.js";
import { allPages } from "./pages.js";

export interface SnapshotListOptions extends CallOptions {
  /** An id or a name. The default is every instance. */
  instance?: string;
}

export async function listSnapshots(
  connection: Connection,
  { instance, signal }: SnapshotListOptions,
): Promise<Snapshot[]> {
  const pages = await allPages(connection, (page) =>
    connection.rpc.listSnapshots({ instanceId: instance, ...page }, { signal }),
  );
  return pages.flatMap(({ snapshots }) => snapshots);
}

/**
 * The id of one of an instance's snapshots. The node rolls back whichever instance a snapshot
 * belongs to, so the id of another's must never reach it.
 */
export async function ownSnapshotId(
  connection: Connection,
  instanceId: string,
  idOrName: string,
  { signal }: CallOptions,
): Promise<string> {
  const id = idOrName.trim().toUpperCase();
  const own = await listSnapshots(connection, { instance: instanceId, signal });
  const found =
    own.find(({ snapshotId }) => snapshotId === id) ??
    own.find(({ name }) => name && name === id.toLowerCase());
  if (found) return found.snapshotId;

  const advice = `"barista snapshots --instance ${instanceId}" lists its own.`;
  if (!isUlid(id)) {
    const message = `Instance ${instanceId} has no snapshot named "${idOrName}". ${advice}`;
    throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message, { code: Code.NotFound });
  }
  const all = await listSnapshots(connection, { signal });
  const owner = all.find(({ snapshotId }) => snapshotId === id)?.instanceId ?? instanceId;
  // A snapshot that is gone is left to the node, which may know the call as a repeated one.
  if (owner === instanceId) return id;
  throw invalid(`Snapshot ${id} belongs to instance ${owner}, and not to ${instanceId}. ${advice}`);
}

/** The id of a snapshot that is given by its id, by a name that only it has, or as INSTANCE/NAME. */
export async function snapshotIdFor(
  connection: Connection,
  given: string,
  options: CallOptions,
): Promise<string> {
  const text = given.trim();
  if (isUlid(text)) return text.toUpperCase();
  const [, instance, name] = /^(.+)\/(.+)$/.exec(text) ?? [];
  if (instance && name) return ownSnapshotId(connection, instance, name, options);

  const [found, other] = await snapshotsNamed(connection, text, options);
  if (found && !other) return found.snapshotId;
  if (found) {
    throw invalid(
      `Several instances have a snapshot named "${text}". Give its id, or one such as ${found.instanceId}/${found.name}.`,
    );
  }
  const message = `There is no snapshot "${text}". "barista snapshots" lists them.`;
  throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message, { code: Code.NotFound });
}

async function snapshotsNamed(connection: Connection, text: string, { signal }: CallOptions) {
  const all = await listSnapshots(connection, { signal });
  return all.filter(({ name }) => name && name === text.toLowerCase());
}
