import { create } from "@bufbuild/protobuf";
import {
  InstanceState,
  RuntimeCapabilitiesSchema,
  UsageSchema,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { bytesToWriteOut } from "../../src/runtimes/limits.js";
import type {
  Runtime,
  RuntimeSnapshots,
  RuntimeStandby,
  Sandbox,
} from "../../src/runtimes/runtime.js";
import type { Witness } from "./witness.js";
import type { CallOptions, Machine, Memory, World } from "./world.js";

/** Contract B on the world's machines. It tells the witness of all that could cost a session. */
export function simulatedRuntime(world: World, witness: Witness, keepsMemory: boolean): Runtime {
  const name = keepsMemory ? "memory" : "plain";
  const { machines, folders } = world;

  function call<T>(
    what: string,
    effect: () => T,
    signal?: AbortSignal,
    ...needs: NonNullable<CallOptions["needs"]>
  ) {
    return world.call(what, effect, { signal, needs: ["substrate", ...needs] });
  }

  function machineOf(instanceId: string): Machine {
    const machine = machines.get(instanceId);
    if (!machine) throw new Error(`${instanceId} has no disk.`);
    return machine;
  }

  function addMachine(instanceId: string): Machine {
    const empty = { diskContent: world.next(), isSynced: true, isOwed: false };
    const machine = { ...empty, runtime: name, needsRelease: false, wasBooted: false };
    machines.set(instanceId, machine);
    return machine;
  }

  function folderAt(path: string) {
    const folder = folders.get(path);
    if (!folder) throw new Error(`There is no folder ${path}.`);
    return folder;
  }

  /** From here on the workload writes to its disk. */
  function run(machine: Machine, memory: Memory): void {
    machine.sandbox = { memory, isFrozen: false };
    machine.needsRelease = true;
    machine.prepared = undefined;
    machine.diskContent = world.next();
    machine.isSynced = false;
    machine.image = undefined;
    machine.lossCause = undefined;
  }

  function release(instanceId: string): void {
    const machine = machines.get(instanceId);
    if (!machine) return;
    if (machine.sandbox?.memory.exitCode !== undefined) machine.lossCause ??= "an exit";
    Object.assign(machine, {
      sandbox: undefined,
      prepared: undefined,
      isInStandby: false,
      needsRelease: false,
      isSynced: true,
    });
    world.wake();
  }

  function save(instanceId: string, path: string): void {
    const machine = machineOf(instanceId);
    const { sandbox, diskContent } = machine;
    if (!sandbox) throw new Error("The sandbox has ended.");
    sandbox.isFrozen = true;
    if (world.outages.has("disk")) throw new Error("no space left on device");
    machine.image = { memory: { ...sandbox.memory }, diskContent, cpuClass: world.cpuClass };
    folderAt(path).image = machine.image;
    machine.isSynced = true;
  }

  function prepare(instanceId: string, path: string | undefined): void {
    const machine = machineOf(instanceId);
    if (path) {
      const { image, isUsed } = folderAt(path);
      world.demand(!isUsed, `The used memory of ${instanceId} is prepared.`);
      world.demand(machine.sandbox?.isFrozen !== false, `${instanceId} is restored while it runs.`);
      if (!image || image.damage) throw new Error("The image cannot be read.");
    } else if (machine.sandbox) return;
    release(instanceId);
    Object.assign(machine, { prepared: { path }, needsRelease: true });
  }

  function go(sandbox: Sandbox, path: string | undefined): void {
    const { instanceId, bundleRef, bootstrap } = sandbox;
    const machine = machineOf(instanceId);
    if (!machine.prepared) {
      if (path) {
        world.reach(
          machine.sandbox ? "a restore adopts its sandbox" : "a restore finds its memory used",
        );
      }
      if (machine.sandbox) return;
      throw new Error("The sandbox is gone.");
    }
    world.demand(machine.prepared.path === path, `${instanceId} runs what was not prepared.`);
    witness.beforeSandboxRuns(sandbox);
    const { image, isUsed } = path ? folderAt(path) : { image: undefined, isUsed: false };
    if (image) {
      world.demand(isUsed, `The memory of ${instanceId} runs without a mark.`);
      witness.beforeRestore(instanceId, machine, image, bundleRef);
    } else witness.onMemoryLost(instanceId);
    const hasWorkload = bootstrap.startCmd.length > 0;
    const fresh = { bundleRef, token: bootstrap.token, hasWorkload, isQuiesced: false };
    run(machine, { ...(image?.memory ?? fresh) });
    machine.wasBooted = !image;
    machine.isOwed = !!image;
    world.wake();
  }

  function takeDisk(instanceId: string, path: string): void {
    const folder = folderAt(path);
    if (folder.diskContent === undefined) return;
    witness.beforeDiskIsTaken(instanceId, path, folder.diskContent);
    const machine = machines.get(instanceId) ?? addMachine(instanceId);
    machine.diskContent = folder.diskContent;
    machine.image = folders.get(path.replace("/disk", "/memory"))?.image;
    machine.lossCause = machine.image ? undefined : "a snapshot of a disk alone";
    machine.isOwed = true;
    folder.diskContent = undefined;
  }

  const snapshots: RuntimeSnapshots = {
    hasBundle: () => true,
    bytesToPause: bytesToWriteOut,
    bytesFreedByRestore: (savedBytes) => savedBytes,
    bytesToCopy: ({ instanceId }) => call(`bytesToCopy ${instanceId}`, () => 0),
    save: ({ instanceId }, path, _, signal) =>
      call(`save ${instanceId} to ${path}`, () => save(instanceId, path), signal),
    keepsConnections: async () => true,
    thaw: ({ instanceId }) =>
      call(`thaw ${instanceId}`, () => {
        const machine = machines.get(instanceId);
        world.demand(!machine?.isInStandby, `The standby of ${instanceId} is thawed unmarked.`);
        if (machine?.sandbox?.isFrozen) run(machine, machine.sandbox.memory);
        return { needsRestoreDuties: false };
      }),
    neverRan: (instanceId) =>
      call(`neverRan ${instanceId}`, () => {
        const machine = machines.get(instanceId);
        return !!(machine?.prepared?.path || machine?.isInStandby);
      }),
    copyDisk(instanceId, path, signal) {
      const copy = () => {
        const { sandbox, diskContent, needsRelease } = machineOf(instanceId);
        const isEnding = needsRelease && !sandbox && !machineOf(instanceId).isInStandby;
        const isAtRest = witness.states.get(instanceId) === InstanceState.PAUSED;
        world.demand(
          !(isEnding && isAtRest),
          `The disk of ${instanceId} is copied while it closes.`,
        );
        world.demand(!sandbox || sandbox.isFrozen, `The disk of ${instanceId} is copied in use.`);
        folderAt(path).diskContent = diskContent;
        witness.copiedDisks.set(path, diskContent);
      };
      return call(`copyDisk ${instanceId} to ${path}`, copy, signal, "disk");
    },
    takeDisk: (instanceId, path) =>
      call(`takeDisk ${instanceId} from ${path}`, () => takeDisk(instanceId, path)),
    async readDisk(path, _, work) {
      await call(`readDisk ${path}`, () =>
        world.demand(folderAt(path).diskContent, `There is no disk to read in ${path}.`),
      );
      return work({ merged: path, upper: path });
    },
  };

  const isIntact = (instanceId: string) => {
    const machine = machines.get(instanceId);
    return !!(machine?.sandbox && machine.isInStandby);
  };

  const standby: RuntimeStandby = {
    keep: ({ instanceId }) =>
      call(`keep ${instanceId}`, () => {
        const machine = machineOf(instanceId);
        if (!machine.sandbox) throw new Error("The frozen sandbox has ended.");
        world.demand(machine.sandbox.isFrozen, `${instanceId} is kept in standby while it runs.`);
        machine.isInStandby = true;
      }),
    isIntact: ({ instanceId }) => call(`isIntact ${instanceId}`, () => isIntact(instanceId)),
    // It takes two calls, so that the node can die between giving up the proof and the thaw.
    async wake(sandbox, path, signal) {
      const { instanceId, bundleRef } = sandbox;
      const begin = () => {
        if (!isIntact(instanceId)) {
          world.reach("a wake finds its standby dead");
          throw new Error("The frozen sandbox can no longer run.");
        }
        const machine = machineOf(instanceId);
        const { image, isUsed } = folderAt(path);
        world.demand(image && isUsed, `The standby of ${instanceId} wakes without a mark.`);
        witness.beforeSandboxRuns(sandbox);
        if (image) witness.beforeRestore(instanceId, machine, image, bundleRef);
        Object.assign(machine, { isInStandby: false, wasBooted: false });
        world.reach("a wake from standby");
      };
      await call(`wake ${instanceId}`, begin, signal);
      return snapshots.thaw(sandbox);
    },
  };

  function kill(instanceId: string): void {
    const machine = machineOf(instanceId);
    world.demand(machine.sandbox?.isFrozen !== false, `${instanceId} is killed while it runs.`);
    machine.sandbox = undefined;
    world.wake();
  }

  return {
    name,
    bundleRef: world.bundleRef,
    snapshots: keepsMemory ? snapshots : undefined,
    standby: keepsMemory ? standby : undefined,
    capabilities: create(RuntimeCapabilitiesSchema, {
      memorySnapshot: keepsMemory,
      liveCheckpoint: keepsMemory,
      fullCopyFork: keepsMemory,
      standby: keepsMemory,
      mounts: keepsMemory,
      commit: keepsMemory,
      capsuleExport: keepsMemory,
      capsuleImport: keepsMemory,
      resize: true,
      liveResize: keepsMemory,
      nodeNetwork: true,
      diskQuota: true,
    }),
    probe: () => call("probe", () => name),
    create({ instanceId }, signal) {
      const make = () => void (machines.get(instanceId) ?? addMachine(instanceId));
      return call(`create ${instanceId}`, make, signal, "disk");
    },
    growDisk({ instanceId }, signal) {
      const grow = () =>
        world.demand(!machines.get(instanceId)?.needsRelease, `${instanceId} grows a disk in use.`);
      return call(`growDisk ${instanceId}`, grow, signal, "disk");
    },
    prepare: ({ instanceId }, { memory }, signal) =>
      call(`prepare ${instanceId}`, () => prepare(instanceId, memory?.folder), signal),
    async go(sandbox, { memory }, signal) {
      await call(`go ${sandbox.instanceId}`, () => go(sandbox, memory?.folder), signal);
      return {};
    },
    limitsReached: async () => [],
    isAlive: (instanceId) =>
      call(`isAlive ${instanceId}`, () => !!machines.get(instanceId)?.sandbox),
    kill: (instanceId) => call(`kill ${instanceId}`, () => kill(instanceId)),
    release: (instanceId) => call(`release ${instanceId}`, () => release(instanceId)),
    destroy: (instanceId) =>
      call(`destroy ${instanceId}`, () => {
        witness.beforeDiskIsDeleted(instanceId);
        release(instanceId);
        machines.delete(instanceId);
      }),
    list: () =>
      call(`list ${name}`, () =>
        [...machines]
          .filter(([, { runtime }]) => runtime === name)
          .map(([instanceId, { needsRelease }]) => ({ instanceId, hasSandbox: needsRelease })),
      ),
    connect: () => Promise.reject(new Error("The simulated guest needs no connection.")),
    usage: (instanceId) => call(`usage ${instanceId}`, () => create(UsageSchema)),
    async close() {},
  };
}
