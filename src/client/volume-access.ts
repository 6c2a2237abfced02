// A volume's files are reached through an instance, since only a sandbox may follow what is in them.

import { VOLUME_LABEL } from "../core/helper-labels.js";
import { newId } from "../core/ids.js";
import { TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Connection } from "./connection.js";
import { perform } from "./operations.js";

/** Two blocks of zeros are a tar archive with nothing in it. */
const EMPTY_ARCHIVE = new Uint8Array(1024);
const HELPER = { path: "/volume", resources: { vcpu: 1, memMib: 128n, diskMib: 16n } };
/** This ends a helper whose client has died. */
const HELPER_POLICY = { ttlSeconds: 30n, ttlAction: TtlAction.DESTROY, standbySeconds: 0 };

/** Where the volume's top folder is. */
export interface VolumePlace {
  instanceId: string;
  path: string;
}

/** Runs work in a helper that has nothing but the volume, so that no symlink in that leads to any other file. */
export async function withVolume<T>(
  connection: Connection,
  { name, readOnly, signal }: { name: string; readOnly: boolean; signal?: AbortSignal },
  work: (place: VolumePlace) => Promise<T>,
): Promise<T> {
  const { rpc } = connection;
  async function* nothing() {
    yield { chunk: EMPTY_ARCHIVE };
  }
  const { path, resources } = HELPER;
  const spec = {
    instanceId: newId(),
    template: { oci: await rpc.uploadFiles(nothing(), { signal }) },
    resources,
    process: { bare: true },
    network: { none: true },
    labels: { [VOLUME_LABEL]: name },
    mounts: [{ source: { case: "volume", value: name } as const, path, readOnly }],
  };
  const { instanceId } = spec;
  const source = { case: "create", value: { spec, policy: HELPER_POLICY } } as const;
  const destroy = () => perform(connection, "destroyInstance", { instanceId });
  try {
    await perform(connection, "runInstance", { source });
    const result = await work({ instanceId, path });
    // Unlike a destroy, a stop fails unless all that was written is on the disk.
    if (!readOnly) await perform(connection, "stopInstance", { instanceId });
    return result;
  } finally {
    await destroy().catch(() => {});
  }
}
