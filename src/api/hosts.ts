// The calls that concern a bucket, or other nodes.
import { hostname } from "node:os";
import { create } from "@bufbuild/protobuf";
import type { ServiceImpl } from "@connectrpc/connect";
import type { Backups } from "../backups/backups.js";
import { BaristaError } from "../core/errors.js";
import { EXISTING_STATES } from "../core/states.js";
import { evacuateNode } from "../fleet/evacuation.js";
import type { Fleet } from "../fleet/fleet.js";
import {
  ErrorReason,
  type Member,
  MemberSchema,
  type NodeAgent,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import { drain } from "../sleep/drain.js";
import { type PresentNeeds, present } from "./listings.js";
import { type NodeInfoNeeds, nodeInfo } from "./node-info.js";
import type { OperationNeeds, Submitter } from "./operations.js";

export type HostsNeeds = PresentNeeds &
  NodeInfoNeeds &
  OperationNeeds & { backups?: Backups; fleet?: Fleet };

export async function describeNode(
  needs: NodeInfoNeeds & Pick<PresentNeeds, "journal">,
  isProbed = true,
): Promise<Member> {
  const { read } = needs.journal;
  return create(MemberSchema, {
    info: await nodeInfo(needs, isProbed),
    hostname: hostname(),
    isDrained: needs.capacity.isDrained,
    instanceCount: EXISTING_STATES.reduce((sum, state) => sum + read.countInstances(state), 0),
  });
}

export function hostsCalls(needs: HostsNeeds, submit: Submitter) {
  const { journal, backups, fleet } = needs;
  const { read } = journal;
  function requireFleet(): Fleet {
    if (fleet) return fleet;
    throw new BaristaError(
      ErrorReason.CAPABILITY_MISSING,
      "This node is in no fleet. Start it with --etcd, --store and --advertise.",
    );
  }

  return {
    listNodes: async () => ({
      nodes: fleet ? await fleet.destinations.nodes() : [await describeNode(needs)],
    }),

    drainNode: async ({ evacuate }) => ({
      operations: await (evacuate
        ? evacuateNode(requireFleet(), () => drain(needs))
        : drain(needs)),
    }),

    async moveInstance(request, context) {
      // The node that is chosen is no part of what was asked for, so a repeat may differ in that.
      const earlier = submit.earlier(request.idempotencyKey);
      if (earlier?.kind === "move") return earlier;
      const record = read.instance(request.instanceId);
      const node = await requireFleet().destinations.destinationFor(record, request.node);
      return submit(requireFleet().verbs.move)({ ...request, node }, context);
    },

    async backUpInstance({ instanceId }, { signal }) {
      const id = idOf(read.instance(instanceId));
      if (!backups)
        throw new BaristaError(
          ErrorReason.OBJECT_STORE_UNAVAILABLE,
          "This node has no bucket. Start it with --store.",
        );
      await backups.backUp(id, signal);
      return present(needs, read.instance(id));
    },

    /** In a fleet the router has brought the instance here by now. */
    async recoverInstance({ instanceId }) {
      const id = idOf(read.instance(instanceId));
      await journal.commit((tx) => {
        if (tx.read.instance(id).instance.held) tx.edit(id).instance.held = false;
      });
      return present(needs, read.instance(id));
    },
  } satisfies Partial<ServiceImpl<typeof NodeAgent>>;
}
