import { fromBinary } from "@bufbuild/protobuf";
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { required } from "../../src/core/required.js";
import { hasEnded } from "../../src/core/states.js";
import {
  type Event,
  EventType,
  ForkInstanceRequestSchema,
  type Operation,
  OperationState,
  PauseInstanceRequestSchema,
  ResizeInstanceRequestSchema,
  ResumeInstanceRequestSchema,
  type Snapshot,
  SnapshotKind,
  SnapshotOrigin,
  InstanceState as State,
  WakeKind,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../src/journal/queries.js";
import type { OperationRecord } from "../../src/journal/records.js";
import type { Sandbox } from "../../src/runtimes/runtime.js";
import { isLegal, TAKES_MEMORY } from "./state-machine.js";
import type { Image, Machine, World } from "./world.js";

export const MEMORY_MIB = 1024;

/** Where each verb that counts "already there" as success leaves its instance. */
const GOALS: Record<string, State> = {
  start: State.RUNNING,
  resume: State.RUNNING,
  pause: State.PAUSED,
  stop: State.STOPPED,
};

/** A stretch of time in which a client used an instance. */
export interface Use {
  instanceId: string;
  fromMs: number;
  toMs: number;
}

/** Holds the invariants that are true at every moment. It sees each commit, and each risky effect. */
export class Witness {
  readonly states = new Map<string, State>();
  /** The operations that have not ended, each as it was admitted. */
  readonly open = new Map<string, OperationRecord>();
  /** The instances that someone has asked to destroy, whatever came of it, and forks that failed. */
  readonly condemned = new Set<string>();
  /** Likewise, the snapshots that someone has asked to delete. */
  readonly unwanted = new Set<string>();
  /** What was on each disk that was copied into a snapshot, by the folder. */
  readonly copiedDisks = new Map<string, number>();
  /** The folders into which a capsule's disk was unpacked. */
  readonly importedDisks = new Set<string>();
  readonly uses: Use[] = [];
  lastCursor = 0n;
  /** Called with the verb and the name of each step that begins. */
  onStep = (_kind: string, _step: string) => {};
  /** The operation that made each fork, as it was admitted. */
  readonly #forks = new Map<string, OperationRecord>();
  readonly #addressOwners = new Map<string, string>();
  readonly #hasHadDisk = new Set<string>();
  /** The instances whose policy has asked for a standby at some time. */
  readonly #hasHadStandby = new Set<string>();
  readonly #ended = new Set<string>();
  readonly #degraded = new Set<string>();

  constructor(
    private readonly world: World,
    readonly read: Queries,
  ) {}

  afterCommit(): void {
    const { world } = this;
    for (const event of this.read.eventsAfter(this.lastCursor, "", -1)) {
      const { cursor, type, opId, instanceId, message } = event;
      world.demand(cursor === ++this.lastCursor, `Event ${cursor} does not follow the last one.`);
      world.demand(!this.#ended.has(opId), `Operation ${opId} goes on after its end.`);
      if (opId && !this.open.has(opId)) this.#onAdmitted(this.read.operation(opId));
      world.note(`  ${EventType[type]} ${instanceId} ${message || State[event.state]}`);
      if (type === EventType.STATE_CHANGED) this.#onState(event);
      if (type === EventType.DEGRADATION) this.#degraded.add(opId);
      if (type === EventType.OPERATION_PROGRESS && ["done", "failed"].includes(message)) {
        this.#onEnded(this.read.operation(opId));
      } else if (type === EventType.OPERATION_PROGRESS) {
        this.onStep(this.open.get(opId)?.operation.kind ?? "", message);
      }
    }
    const open = [...this.open.values()];
    for (const { instanceId } of open
      .map((it) => it.operation)
      .filter((it) => it.kind === "pause")) {
      const { policy } = this.read.instance(instanceId).instance;
      if (policy?.standbySeconds) this.#hasHadStandby.add(instanceId);
    }
    const busy = open.flatMap((it) => (!it.isComposite && it.operation.instanceId) || []);
    world.demand(new Set(busy).size === busy.length, "An instance has two open operations.");
    const lost = this.read.withoutSnapshot(this.#neededSnapshotIds());
    world.demand(lost.length === 0, `The manifest of ${lost} goes while something refers to it.`);
  }

  /** A guest finds open exactly what its own spec asks for, at an address that is its alone. */
  beforeSandboxRuns(sandbox: Sandbox): void {
    const { world } = this;
    const { instanceId, address } = sandbox;
    this.#checkMounts(sandbox);
    const own = this.read.instance(instanceId).instance.spec.network?.allowHostPorts ?? [];
    const open = world.openings.get(address) ?? [];
    // A destroy closes them.
    const isRight =
      String(open) === String(own) || (!open.length && this.condemned.has(instanceId));
    world.demand(address && isRight, `${instanceId} runs at "${address}" with ports ${open} open.`);
    const earlier = this.#addressOwners.get(address) ?? instanceId;
    this.#addressOwners.set(address, instanceId);
    if (earlier === instanceId || this.states.get(earlier) === State.DESTROYED) return;
    world.reach("an address changes hands");
    world.demand(this.read.instance(earlier).address !== address, `${address} has two owners.`);
  }

  /** The memory that goes with the instance's disk is given up. */
  onMemoryLost(instanceId: string): void {
    const { world } = this;
    const machine = world.machines.get(instanceId);
    if (!machine?.isOwed) return;
    const { image } = machine;
    const cause =
      machine.lossCause ??
      (this.condemned.has(instanceId) ? "a destroy" : undefined) ??
      (image?.damage && `${image.damage} damage`) ??
      (image && image.cpuClass !== world.cpuClass ? "another processor" : undefined);
    world.demand(cause, `${instanceId} loses its memory for no cause.`);
    world.reach(`memory is lost to ${cause}`);
  }

  beforeRestore(instanceId: string, machine: Machine, image: Image, bundleRef: string): void {
    const { world } = this;
    const demand = (holds: boolean, what: string) =>
      world.demand(holds, `The memory of ${instanceId} ${what}.`);
    demand(machine.sandbox?.isFrozen !== false, "is restored while it runs");
    demand(image.diskContent === machine.diskContent, "runs twice, or on a disk not its own");
    demand(image.cpuClass === world.cpuClass, "is restored on another processor");
    demand(image.memory.bundleRef === bundleRef, "is restored with another bundle");
    world.reach(bundleRef === world.bundleRef ? "a restore" : "a restore after an upgrade");
  }

  mayLackDisk(instanceId: string): boolean {
    return this.condemned.has(instanceId) || !this.#hasHadDisk.has(instanceId);
  }

  beforeDiskIsDeleted(instanceId: string): void {
    const mayGo = this.mayLackDisk(instanceId);
    this.world.demand(mayGo, `The disk of ${instanceId} is deleted without a destroy.`);
  }

  /** A fork gets the disk that its source had, and a rollback loses none. */
  beforeDiskIsTaken(instanceId: string, path: string, content: number): void {
    const { world } = this;
    if (this.importedDisks.has(path)) return;
    const { sourceSnapshotId, workingCopyId, capture } = this.#forks.get(instanceId)?.notes ?? {};
    const sourcePath = `${sourceSnapshotId}/disk`;
    if (path === sourcePath || path === `${workingCopyId}/disk`) {
      const isRight = content === this.copiedDisks.get(sourcePath);
      world.demand(isRight, `The fork ${instanceId} gets a disk that is not its source's.`);
      world.demand(capture || path !== sourcePath, `${instanceId} takes a shared snapshot's disk.`);
      world.reach(capture ? "a fork of an instance" : "a fork of a snapshot");
      return;
    }
    const { diskContent, sandbox } = required(world.machines.get(instanceId), "a disk");
    const isKept = this.read.snapshots(instanceId).some(({ snapshot }) => {
      const folder = world.folders.get(`${snapshot.snapshotId}/disk`);
      return folder?.isSealed && folder.diskContent === diskContent;
    });
    world.demand(isKept, `A rollback discards the disk of ${instanceId}.`);
    world.demand(!sandbox, `The disk of ${instanceId} is replaced under its sandbox.`);
    world.reach("a rollback");
  }

  beforeImageIsRemoved(digest: string): void {
    for (const [instanceId, state] of this.states) {
      if (state === State.DESTROYED && this.read.snapshots(instanceId).length === 0) continue;
      const its = this.read.instance(instanceId).instance.spec.template?.oci?.digest;
      this.world.demand(its !== digest, `The image of ${instanceId} is removed.`);
    }
    for (const { name, snapshotId } of this.read.templates()) {
      const its = this.read.findSnapshot(snapshotId)?.instance.spec.template?.oci?.digest;
      this.world.demand(its !== digest, `The image of the template ${name} is removed.`);
    }
  }

  beforeSnapshotIsRemoved(snapshotId: string): void {
    const stored = this.read.findSnapshot(snapshotId)?.snapshot;
    const isNeeded = this.#neededSnapshotIds().includes(snapshotId);
    const mayGo = !stored || (this.#isGivenUp(stored) && !isNeeded);
    this.world.demand(mayGo, `The files of ${snapshotId} go while something refers to it.`);
  }

  /** A snapshot has durable files, and its memory and its disk go together. */
  checkFiles(snapshot: Snapshot): void {
    const { snapshotId, origin, kind } = snapshot;
    if (this.#isGivenUp(snapshot)) return;
    const { world } = this;
    const [memory, disk] = ["memory", "disk"].map((it) => world.folders.get(`${snapshotId}/${it}`));
    const demand = (holds: unknown, what: string) =>
      world.demand(holds, `Snapshot ${snapshotId} ${what}.`);
    if (origin === SnapshotOrigin.PAUSE) {
      const isCopyOfDeleted = disk && !memory?.image;
      if (kind === SnapshotKind.DISK_ONLY || isCopyOfDeleted) return;
      demand(memory?.isSealed && memory.image, "has no durable memory");
      return;
    }
    demand(disk?.isSealed && disk.diskContent, "has no durable disk");
    if (origin === SnapshotOrigin.REQUESTED && kind === SnapshotKind.MEMORY_AND_DISK) {
      demand(memory?.isSealed && memory.image, "has no durable memory");
    }
    if (!memory?.image) return;
    demand(memory.image.diskContent === disk?.diskContent, "pairs memory with another disk");
  }

  /** The snapshots of templates, and those that open operations have found or have had taken. */
  #neededSnapshotIds(): string[] {
    const sources = [...this.open.values()]
      .filter(({ operation: { kind, opId }, notes }) => {
        if (!notes.sourceSnapshotId || kind === "destroy") return false;
        const capture = this.read.operationWithKey(`the capture for ${opId}`)?.operation;
        return !notes.capture || capture?.state === OperationState.DONE;
      })
      .map(({ notes }) => notes.sourceSnapshotId);
    return [...sources, ...this.read.templates().map(({ snapshotId }) => snapshotId)];
  }

  #isGivenUp({ snapshotId, instanceId }: Snapshot): boolean {
    if (this.read.templateNamesOf(snapshotId).length > 0) return false;
    return this.unwanted.has(snapshotId) || this.condemned.has(instanceId);
  }

  #onAdmitted(record: OperationRecord): void {
    const { world } = this;
    const { operation, notes, request } = record;
    const { kind, opId, instanceId } = operation;
    this.open.set(opId, record);
    world.note(`  admitted ${kind} ${instanceId} ${notes.trigger}`);
    if (notes.trigger) world.reach(`${kind} for ${notes.trigger}`);
    if (notes.trigger === "the TTL") this.#checkIdleTime(record);
    if (kind === "destroy") this.condemned.add(instanceId);
    if (kind === "fork") this.#forks.set(instanceId, record);
    if (kind === "delete_snapshot") this.unwanted.add(notes.snapshotId);

    const machine = world.machines.get(instanceId);
    if (!machine || hasEnded(operation)) return;
    if (kind === "stop" && notes.stopReason?.requested) machine.lossCause ??= "a stop";
    if (kind === "pause") {
      const { keepMemory = true } = fromBinary(PauseInstanceRequestSchema, request);
      if (!keepMemory || machine.runtime === "plain") machine.lossCause ??= "a disk-only pause";
    }
    const pausedIn = kind === "delete_snapshot" && this.read.instance(instanceId).pauseSnapshotId;
    if (pausedIn === notes.snapshotId) machine.lossCause ??= "a deleted snapshot";
  }

  #checkIdleTime({ operation: { instanceId, createdAt } }: OperationRecord): void {
    const atMs = timestampMs(required(createdAt, "a time"));
    const ttlMs = Number(this.read.instance(instanceId).instance.policy?.ttlSeconds) * 1000;
    const uses = this.uses.filter((use) => use.instanceId === instanceId && use.fromMs < atMs);
    const wasIdle = ttlMs > 0 && uses.every(({ toMs }) => toMs + ttlMs <= atMs);
    this.world.demand(wasIdle, `The TTL of ${instanceId} fires early.`);
  }

  #onState({ instanceId, opId, state, stopReason }: Event): void {
    const { world, states } = this;
    const from = states.get(instanceId) ?? State.UNSPECIFIED;
    const change = `${State[from]} to ${State[state]}`;
    world.demand(isLegal(from, state), `${instanceId} goes from ${change}.`);
    world.reach(change);
    states.set(instanceId, state);
    if (state === State.CREATED || state === State.RUNNING) this.#hasHadDisk.add(instanceId);
    this.#checkPromisedMemory();

    const machine = world.machines.get(instanceId);
    if (machine && state === State.RUNNING) machine.isOwed = true;
    if (machine?.sandbox && state === State.RUNNING) {
      const { hasWorkload, token } = machine.sandbox.memory;
      world.demand(hasWorkload, `${instanceId} runs without its workload.`);
      const isOwn = token === this.read.instance(instanceId).bootstrap?.token;
      world.demand(isOwn || this.condemned.has(instanceId), `${instanceId} has another's token.`);
    }
    const { operation, notes } = this.read.operation(opId);
    // The memory of a rollback that failed half-way is in snapshots, and the operation says so.
    if (machine && notes.workingCopyId && operation.degraded.includes("before the rollback")) {
      if (state !== State.RUNNING && state !== State.PAUSED)
        machine.lossCause ??= "a failed rollback";
    }
    if (state !== State.STOPPED) return;
    this.onMemoryLost(instanceId);
    world.demand(
      stopReason?.requested || stopReason?.detail,
      `${instanceId} stops with no reason.`,
    );
  }

  #checkPromisedMemory(): void {
    let promisedMib = 0n;
    for (const [id, state] of this.states)
      promisedMib += TAKES_MEMORY.has(state)
        ? this.read.instance(id).instance.resources.memMib
        : 0n;
    this.world.demand(promisedMib <= MEMORY_MIB, `${promisedMib} MiB of memory are promised.`);
  }

  /** A volume has its files, and no sandbox has it while another one writes it. */
  #checkMounts({ instanceId, mounts }: Sandbox): void {
    const { world } = this;
    for (const { source, readOnly } of mounts) {
      if (source.case !== "volume") continue;
      world.demand(world.volumes.has(source.value), `${instanceId} mounts a volume that is gone.`);
      world.reach(`a volume is ${readOnly ? "read" : "written"}`);
      for (const [id, { sandbox }] of world.machines) {
        const [theirs] =
          id !== instanceId && sandbox ? this.read.instance(id).instance.spec.mounts : [];
        // A reader has a view of its own.
        const isShared = theirs && !theirs.readOnly && !readOnly;
        world.demand(!isShared, `${instanceId} and ${id} both write a volume.`);
      }
    }
  }

  /** The operation names every fork that it has begun, and is DONE only if all have been made. */
  #checkForks({ opId, partIds, error }: Operation, { request }: OperationRecord): void {
    const { count } = fromBinary(ForkInstanceRequestSchema, request);
    for (let n = 0; n < count; n++) {
      const part = this.read.operationWithKey(`fork ${n} for ${opId}`)?.operation;
      this.world.demand(!part || partIds.includes(part.opId), `${opId} does not name fork ${n}.`);
      this.world.demand(error || part?.state === OperationState.DONE, `${opId} lacks fork ${n}.`);
    }
  }

  #onEnded({ operation }: OperationRecord): void {
    const { world } = this;
    const { opId, kind, instanceId, degraded, state, error } = operation;
    const admitted = required(this.open.get(opId), "an open operation");
    this.open.delete(opId);
    this.#ended.add(opId);
    world.note(`  ended ${kind} ${instanceId} ${error?.message ?? ""}`);
    world.reach(`${kind} ${OperationState[state]}`);
    const demand = (holds: unknown, what: string) =>
      world.demand(holds, `The ${kind} of ${instanceId} ${what}.`);
    demand(hasEnded(operation), "is announced as ended, and is not");
    // A composite's parts make the events.
    demand(
      !degraded || admitted.isComposite || this.#degraded.has(opId),
      "is degraded with no event",
    );
    demand(degraded || !this.#degraded.has(opId), "has a degradation only as an event");
    if (error?.message.startsWith("Cancelled")) world.reach("a destroy cancels an operation");
    if (error?.message.includes("restarted")) world.reach("an interrupted operation is undone");

    const made = this.read.findSnapshot(operation.snapshotId)?.snapshot;
    if (made) this.checkFiles(made);
    const machine = world.machines.get(instanceId);
    const now = this.states.get(instanceId);
    if (/^(resize|grow)$/.test(kind)) {
      this.#checkPromisedMemory();
      const asked =
        fromBinary(ResizeInstanceRequestSchema, admitted.request).resources?.memMib ?? 0n;
      const { memMib } = this.read.instance(instanceId).instance.resources;
      demand(error || memMib >= asked, `is done, and leaves ${memMib} MiB`);
      return;
    }
    if (operation.steps.length === 0) {
      demand(!error && now === GOALS[kind], `is skipped, though it is ${State[now ?? 0]}`);
      world.reach(`a ${kind} is already there`);
      return;
    }
    if (kind === "import_capsule" && !error) {
      this.#hasHadDisk.add(instanceId);
      world.reach(`an import ends ${State[now ?? 0]}`);
    }
    if (/^(fork|import_capsule)$/.test(kind) && error) this.condemned.add(instanceId);
    if (kind === "fork") demand((now === State.RUNNING) === !error, `ends ${State[now ?? 0]}`);
    if (/^(resume|fork)$/.test(kind) && now === State.RUNNING && machine?.wasBooted) {
      const schema = kind === "fork" ? ForkInstanceRequestSchema : ResumeInstanceRequestSchema;
      const { requireMemory } = fromBinary(schema, admitted.request);
      demand(!requireMemory, "boots afresh, though it required memory");
      demand(degraded.includes("cold boot"), "boots afresh and does not say so");
      world.reach(`a ${kind} falls back to a cold boot`);
    }
    if (kind === "fork_many") this.#checkForks(operation, admitted);
    if (state !== OperationState.DONE) return;
    if (operation.image) demand(world.images.has(operation.image.digest), "leaves no image");
    if (degraded.includes("it is now needed")) world.reach("a removal spares a newly needed image");
    if (kind === "destroy") demand(!machine, "is done, and the disk is there");
    if (kind === "stop") demand(!machine?.needsRelease, "is done, and the sandbox is there");
    if (kind === "pause") {
      const { standbySeconds } = fromBinary(PauseInstanceRequestSchema, admitted.request);
      const mayStay = standbySeconds ?? this.#hasHadStandby.has(instanceId);
      const isKept = mayStay && machine?.sandbox?.isFrozen;
      demand(!machine?.sandbox || isKept, "is done, and the sandbox is there");
    }
    if (kind === "resume") {
      const isCold = operation.wakeKind === WakeKind.COLD_BOOT;
      demand(operation.wakeKind && isCold === degraded.includes("cold boot"), "misnames its wake");
    }
  }
}
