// What the nodes of a fleet ask of each other, besides Contract A.
import type { ServiceImpl } from "@connectrpc/connect";
import type { Backups } from "../backups/backups.js";
import { Sender } from "../backups/sender.js";
import type { Stores } from "../backups/stores.js";
import { madeImageRef } from "../core/image-source.js";
import { required } from "../core/required.js";
import type { Peer, SharedImage } from "../gen/barista/fleet/v1/fleet_pb.js";
import type { Fleet } from "./fleet.js";

export function peerService(stores: Stores, backups: Backups, fleet: Fleet) {
  const { journal, bucket } = stores;
  return {
    refresh: (_: object, { signal }: { signal: AbortSignal }) =>
      fleet.needs.rowSync.sync(signal).then(() => ({})),

    async revoke({ instanceId, epoch }, { signal }) {
      const record = fleet.holdings.find(instanceId);
      if (record && record.instance.executionEpoch < epoch)
        await fleet.holdings.giveUp(instanceId, signal);
      return {};
    },

    async shareImage(
      { digest, project }: { digest: string; project: string },
      { signal }: { signal: AbortSignal },
    ) {
      const part = await new Sender(stores, await bucket.generation(signal), []).image(
        digest,
        signal,
      );
      const names = journal.read
        .of(project)
        .imageNames()
        .filter((it) => it.digest === digest);
      return { digest, project, part, names: names.map(({ name }) => name) };
    },

    async takeImage(
      { digest, project, part, names }: Omit<SharedImage, "$typeName">,
      { signal }: { signal: AbortSignal },
    ) {
      await backups.fetcher.image(digest, project, required(part, "an image's files"), signal);
      await journal.commit((tx) => {
        for (const name of names) tx.nameImage(project, name, madeImageRef(name, digest));
      });
      return {};
    },
  } satisfies ServiceImpl<typeof Peer>;
}

export type PeerCalls = ReturnType<typeof peerService>;
