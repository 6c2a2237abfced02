// The calls of Contract A that no one node can answer for a fleet.
import { create } from "@bufbuild/protobuf";
import type { Client, HandlerContext, ServiceImpl } from "@connectrpc/connect";
import { BaristaError } from "../../core/errors.js";
import { HOPS_HEADER } from "../../core/peer-headers.js";
import { required } from "../../core/required.js";
import { fromConnectError } from "../../core/wire-errors.js";
import type { Fleet } from "../../fleet/fleet.js";
import { headersFor } from "../../fleet/peers.js";
import {
  ErrorReason,
  GetStatsResponseSchema,
  type Instance,
  ListSnapshotsResponseSchema,
  type NodeAgent,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { checkPageToken, hasLabels } from "../listings.js";
import { callerOfCall } from "../server.js";

type Service = ServiceImpl<typeof NodeAgent>;
type Options = { headers: Record<string, string>; signal: AbortSignal };

const BATCH = 1000;

export function fleetWideCalls(local: Service, routed: Service, fleet: Fleet): Partial<Service> {
  const { nodeId, registry, members, peers, journal, present } = fleet.needs;
  const callerOf = ({ values }: HandlerContext) =>
    required(values.get(callerOfCall), "a call's caller");

  async function fromOthers<T>(
    context: HandlerContext,
    ask: (api: Client<typeof NodeAgent>, options: Options) => Promise<T>,
  ): Promise<T[]> {
    if (context.requestHeader.has(HOPS_HEADER)) return [];
    const options = { headers: headersFor(callerOf(context)), signal: context.signal };
    const asking = (await fleet.destinations.others()).map(async (it) =>
      ask(await peers.to(it).api(), options),
    );
    return Promise.all(asking).catch((error) => Promise.reject(fromConnectError(error)));
  }

  /** It is refused while etcd is down, since the other nodes would not learn of the change. */
  const shared =
    <Request, Reply>(change: (request: Request, context: HandlerContext) => Reply) =>
    async (request: Request, context: HandlerContext): Promise<Awaited<Reply>> => {
      await fleet.needs.rowSync
        .sync(context.signal)
        .catch((error) => fleet.needs.etcd.isReachable || Promise.reject(error));
      const reply = await change(request, context);
      await fleet.share(context.signal);
      return reply;
    };

  return {
    setSecret: shared(local.setSecret),
    deleteSecret: shared(local.deleteSecret),
    createKey: shared(local.createKey),
    deleteKey: shared(local.deleteKey),
    setQuota: shared(local.setQuota),

    /** Looking at an instance whose node is lost takes it nowhere. */
    async getInstance(request, context) {
      const caller = callerOf(context);
      const isHere = fleet.holdings.find(request.instanceId, journal.read.within(caller));
      const entry = !isHere && (await registry.find(caller, request.instanceId))?.entry;
      const isLost =
        entry &&
        entry.instance.nodeId !== nodeId &&
        (await members.get(entry.instance.nodeId))?.isLost !== false;
      if (isLost) return fleet.presentEntry(entry);
      try {
        return await routed.getInstance(request, context);
      } catch (error) {
        // Its node has been found lost while this call waited for it.
        if (!entry || BaristaError.from(error).reason !== ErrorReason.INSTANCE_HELD) throw error;
        return fleet.presentEntry(entry);
      }
    },

    async listInstances({ states, labelSelector, pageSize, pageToken }, context) {
      checkPageToken(pageToken);
      const size = pageSize || Infinity;
      const found: Instance[] = [];
      const isLost = new Map<string, Promise<boolean>>();
      // One more than a page shows whether another follows.
      for (
        let after: string | undefined = pageToken.toUpperCase();
        after !== undefined && found.length <= size;
      ) {
        const { entries, last } = await registry.page(
          callerOf(context),
          after,
          Math.min(size + 1, BATCH),
        );
        after = last;
        for (const entry of entries) {
          const { spec, nodeId: owner } = entry.instance;
          if (!isLost.has(owner))
            isLost.set(
              owner,
              members.get(owner).then((it) => it?.isLost !== false),
            );
          const own = owner === nodeId && fleet.holdings.find(spec.instanceId);
          const instance = own
            ? present(own)
            : (await isLost.get(owner))
              ? await fleet.presentEntry(entry)
              : entry.instance;
          if (
            (states.length === 0 || states.includes(instance.state)) &&
            hasLabels(spec.labels, labelSelector)
          )
            found.push(instance);
        }
      }
      return {
        instances: found.slice(0, size),
        nextPageToken: found.length > size ? found[size - 1]?.spec?.instanceId : "",
      };
    },

    async getStats(request, context) {
      if (request.instanceId) return routed.getStats(request, context);
      const own = create(GetStatsResponseSchema, await local.getStats(request, context));
      const all = [
        own,
        ...(await fromOthers(context, (api, options) => api.getStats(request, options))),
      ];
      return {
        instances: all
          .flatMap(({ instances }) => instances)
          .sort((a, b) => (a.instanceId < b.instanceId ? -1 : 1)),
      };
    },

    async listSnapshots(request, context) {
      if (request.instanceId) return routed.listSnapshots(request, context);
      const own = create(ListSnapshotsResponseSchema, await local.listSnapshots(request, context));
      const pages = [
        own,
        ...(await fromOthers(context, (api, options) => api.listSnapshots(request, options))),
      ];
      const all = pages
        .flatMap(({ snapshots }) => snapshots)
        .sort((a, b) => (a.snapshotId < b.snapshotId ? -1 : 1));
      const snapshots = all.slice(0, request.pageSize || Infinity);
      const hasMore =
        snapshots.length < all.length || pages.some(({ nextPageToken }) => nextPageToken);
      return { snapshots, nextPageToken: hasMore ? snapshots.at(-1)?.snapshotId : "" };
    },
  };
}
