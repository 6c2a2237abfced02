// The operations by which an instance leaves a node.

import { isCurrent } from "../backups/contents.js";
import type { Uploader } from "../backups/uploader.js";
import { BaristaError, invalid } from "../core/errors.js";
import { displayName, RESTING_STATES, wrongState } from "../core/states.js";
import {
  ErrorReason,
  EventType,
  GetInstanceRequestSchema,
  InstanceState,
  type MoveInstanceRequest,
  MoveInstanceRequestSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Addresses } from "../instances/addresses.js";
import { claim } from "../instances/admission/transitions.js";
import type { SnapshotFiles } from "../instances/snapshot-catalog.js";
import { defineVerb, type Run } from "../instances/verb.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf, wipeSecrets } from "../journal/records.js";
import { deleteIfLast, LIST } from "../journal/snapshot-references.js";
import type { Transaction } from "../journal/transaction.js";
import type { LogStore } from "../logs/log-store.js";
import type { Registry } from "./registry.js";

const { RUNNING, CHECKPOINTING, RESUMING, STARTING, PAUSED } = InstanceState;

export interface LeavingNeeds extends Lifecycle {
  nodeId: string;
  journal: Journal;
  snapshots: SnapshotFiles;
  addresses: Addresses;
  logs: Pick<LogStore, "remove">;
  registry: Registry;
  uploader: Uploader;
  /** Writes the instance's entry. */
  publish(id: string): Promise<void>;
  /** Has the instance resumed on whichever other node has it, and gives how that falls short. */
  resumeElsewhere(id: string, key: string, signal: AbortSignal): Promise<string>;
}

export function checkMovable(uploader: Uploader, record: InstanceRecord): void {
  const { instance } = record;
  if (!uploader.takes(record)) {
    const message = `The ${instance.runtime} runtime uploads nothing, so ${displayName(instance)} stays on its node.`;
    throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
  }
  if (instance.spec.mounts.length > 0)
    throw invalid(
      `The ${displayName(instance)} mounts a volume or a folder of its node, and so stays there. "barista export --with-volumes" can carry it.`,
    );
}

export function leavingVerbs(needs: LeavingNeeds) {
  const { nodeId, journal, engine, verbs, snapshots, addresses, logs, registry, uploader } = needs;

  /** The record stays, as operations refer to it. No watcher is told that it is destroyed, since it is not. */
  function forget(run: Run, tx: Transaction): void {
    const { id } = run.target;
    const record = tx.edit(id);
    const ids = tx.read.snapshots(id).map(({ snapshot }) => snapshot.snapshotId);
    for (const snapshotId of ids) {
      tx.unlistSnapshot(snapshotId);
      deleteIfLast(tx, snapshotId, LIST);
    }
    wipeSecrets(record);
    Object.assign(record, { hasLeft: true, isOffloaded: false, address: "", pauseSnapshotId: "" });
    Object.assign(record.instance, {
      state: InstanceState.DESTROYED,
      ready: false,
      network: undefined,
    });
    tx.heads.delete(id);
    tx.emit({
      type: EventType.FENCED,
      instanceId: id,
      opId: run.operation.opId,
      message: "another node has the instance",
    });
    run.afterwards.push(async () => {
      for (const snapshotId of journal.read.withoutSnapshot(ids))
        await snapshots.remove(snapshotId);
      await Promise.all([addresses.updateFirewall(), journal.eraseDeleted()]);
    });
  }

  const letGo = {
    name: "let-go",
    async run({ target }: Run): Promise<void> {
      await target.destroy();
      await logs.remove(target.id);
    },
  };

  const relinquish = defineVerb({
    kind: "relinquish",
    request: GetInstanceRequestSchema,
    admit: ({ instanceId }, admission) =>
      void admission.takeOver(
        instanceId,
        "Cancelled, because another node has taken the instance. Try again.",
      ),
    steps: [letGo],
    finish: forget,
  });

  async function transfer({
    target: { id, record },
    request,
  }: Run<MoveInstanceRequest>): Promise<void> {
    for (;;) {
      const known = await registry.read(id);
      const { nodeId: owner, executionEpoch = 0n } = known?.entry.instance ?? {};
      if (known && executionEpoch > record.instance.executionEpoch) return;
      if (!isCurrent(journal.read, journal.read.instance(id)))
        throw invalid("The instance was changed while it was moved. Try again.");
      const isPublished =
        owner === nodeId && known?.entry.head === journal.read.heads.summary(id)?.name;
      if (!known || !isPublished) await needs.publish(id);
      else if (await registry.transfer(known, request.node, "its owner")) return;
    }
  }

  const handOver = defineVerb({
    kind: "hand_over",
    request: MoveInstanceRequestSchema,
    admit({ instanceId }, admission) {
      const record = claim(admission, instanceId);
      const { state } = record.instance;
      if (state === RUNNING)
        admission.runFirst(verbs.pause, { instanceId, requireMemory: true, standbySeconds: 0 });
      if (!RESTING_STATES.includes(state) || record.instance.held)
        throw wrongState(record.instance, "move", ErrorReason.INVALID_SPEC);
    },
    steps: [
      {
        name: "upload",
        async run({ target, signal }) {
          // This node is about to delete its copy.
          await uploader.checkHead(target.id, signal);
          await uploader.instance(target.id, signal, true);
        },
      },
      { name: "transfer", run: transfer },
      letGo,
    ],
    finish: forget,
    // If the transfer has gone through unseen, the node learns so from etcd before it runs anything.
    async undo() {},
  });

  async function resumeIt(run: Run): Promise<void> {
    const { id, record } = run.target;
    if (!run.notes.wasRunning) return;
    if (record.hasLeft) {
      const shortfall = await needs.resumeElsewhere(
        id,
        `the resume for ${run.operation.opId}`,
        run.signal,
      );
      if (shortfall) run.degrade(shortfall);
    } else if (record.instance.state === PAUSED) {
      const target = { case: "instanceId", value: id } as const;
      await engine.delegate(run, "the resume", verbs.resume, {
        target,
        requireMemory: true,
        fromAnyState: true,
      });
    }
  }

  /** Its request names the node by its id. */
  const move = defineVerb({
    kind: "move",
    request: MoveInstanceRequestSchema,
    isComposite: true,
    admit(request, { tx, draft, skip }) {
      const record = tx.read.instance(request.instanceId);
      request.instanceId = idOf(record);
      draft.operation.instanceId = idOf(record);
      if (request.node === nodeId) return skip();
      checkMovable(uploader, record);
      draft.notes.wasRunning = [RUNNING, CHECKPOINTING, RESUMING, STARTING].includes(
        record.instance.state,
      );
    },
    steps: [
      {
        name: "hand-over",
        run: async (run) =>
          void (await engine.delegate(run, "the handover", handOver, run.request)),
      },
      { name: "resume", isPlanned: (_, { draft }) => draft.notes.wasRunning, run: resumeIt },
    ],
    async undo(run) {
      const leftPaused = () => run.degrade("the instance is left paused, with its memory");
      if (run.operation.currentStep === "resume") leftPaused();
      else await resumeIt(run).catch(leftPaused);
    },
  });

  return { move, handOver, relinquish };
}
