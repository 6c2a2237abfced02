import type { ServiceImpl } from "@connectrpc/connect";
import { CURSOR_HEADER } from "../core/cursor-header.js";
import { BaristaError } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { watchOperation } from "../engine/progress.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason, type NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { isReady, notReady, untilReadyOrAtRest } from "../instances/readiness.js";
import { idOf } from "../journal/records.js";
import type { LogStore } from "../logs/log-store.js";
import { type CapsuleNeeds, capsuleCalls } from "./capsules.js";
import { fileCalls } from "./files.js";
import { folderCalls } from "./folders.js";
import { type ForwardNeeds, forward } from "./forward.js";
import type { ReachNeeds } from "./guest-access.js";
import { reachGuests } from "./guest-access.js";
import { type HostsNeeds, hostsCalls } from "./hosts.js";
import { listImages } from "./images.js";
import { listInstances, listSnapshots, listTemplates, present } from "./listings.js";
import type { NodeInfoNeeds } from "./node-info.js";
import { nodeInfo } from "./node-info.js";
import type { OperationNeeds } from "./operations.js";
import { operationCalls, submitterFor } from "./operations.js";
import { processCalls } from "./processes.js";
import { type ProjectNeeds, projectCalls } from "./projects.js";
import { sendHeaders } from "./server.js";
import type { SleepNeeds } from "./sleep.js";
import { sleepCalls } from "./sleep.js";
import type { UsageNeeds } from "./usage.js";
import { diskUsage, stats } from "./usage.js";
import { listVolumes } from "./volumes.js";
import { checkCursor, watchEvents } from "./watch.js";

export type ApiNeeds = OperationNeeds &
  CapsuleNeeds &
  HostsNeeds &
  SleepNeeds &
  ReachNeeds &
  UsageNeeds &
  ProjectNeeds &
  ForwardNeeds &
  NodeInfoNeeds & {
    logs: Pick<LogStore, "read">;
    buildCalls(caller: Caller): BuildCalls;
    consoleLink?(caller: Caller): Promise<string>;
  };

/** A build is a client of this API itself, so the node supplies these. */
export type BuildCalls = Pick<ServiceImpl<typeof NodeAgent>, "uploadFiles" | "buildImage">;

/** Contract A for one caller, behind guard.ts. Each mutation hands its request to the engine, and each read goes to the journal. */
export function nodeService(needs: ApiNeeds, caller: Caller): ServiceImpl<typeof NodeAgent> {
  const { journal, images, clock } = needs;
  const { read } = journal;
  const reach = reachGuests(needs, caller.readOnly || caller.isPassive);

  return {
    getNodeInfo: () => nodeInfo(needs),
    getStats: (request) => stats(needs, request),
    async createConsoleLink() {
      if (needs.consoleLink) return { url: await needs.consoleLink(caller) };
      throw new BaristaError(
        ErrorReason.CAPABILITY_MISSING,
        "Ask for a link on the node's own API.",
      );
    },
    getDiskUsage: () => diskUsage(needs),

    getInstance: ({ instanceId }) => present(needs, read.instance(instanceId)),
    async waitUntilReady({ instanceId, timeoutMs }, { signal }) {
      const id = idOf(read.instance(instanceId));
      const record = await untilReadyOrAtRest(journal, clock, id, timeoutMs, signal);
      if (!isReady(record.instance)) throw notReady(record.instance);
      return present(needs, record);
    },
    listInstances: (request) => listInstances(needs, request),
    listSnapshots: (request) => listSnapshots(read, request),
    listTemplates: ({ name }) => listTemplates(read, name),
    listImages: () => listImages(journal, images, caller),

    uploadFiles: (...call) => needs.buildCalls(caller).uploadFiles(...call),
    buildImage: (...call) => needs.buildCalls(caller).buildImage(...call),
    listVolumes: ({ name }) => listVolumes(read, name),
    forward: (frames, { signal }) => forward(needs, frames, signal),

    getOperation: ({ opId }) => read.operation(opId).operation,
    watchOperation: ({ opId }, { signal }) => watchOperation(journal, opId, signal),
    watchEvents({ fromCursor, fromOldest, instanceId }, context) {
      // A client may subscribe to an instance that it is about to create.
      const isName = instanceId && !isUlid(instanceId);
      const id = isName ? idOf(read.instance(instanceId)) : instanceId.toUpperCase();
      const after = fromCursor || (fromOldest ? read.eventFloor() : read.lastCursor());
      checkCursor(journal, after);
      context.responseHeader.set(CURSOR_HEADER, String(after));
      sendHeaders(context);
      return watchEvents(journal, after, id, context.signal);
    },

    ...operationCalls(needs, caller),
    ...hostsCalls(needs, submitterFor(needs, caller)),
    ...capsuleCalls(needs, caller),
    ...projectCalls(needs, caller),
    ...sleepCalls(needs, caller),
    ...processCalls(needs, reach),
    ...fileCalls(reach),
    ...folderCalls(reach),
  };
}
