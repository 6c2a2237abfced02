import type { Logger } from "pino";
import {
  type BundleFiles,
  type BundleStore,
  guestFiles,
  readGuestFolder,
} from "../bundles/index.js";
import { BaristaError, invalid, messageOf } from "../core/errors.js";
import { EXISTING_STATES } from "../core/states.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Room } from "../host/room.js";
import type { ImageStore } from "../images/image-store.js";
import type { Journal } from "../journal/journal.js";
import type { Network } from "../network/network.js";
import { checkEngine } from "../runtimes/fake/engine-facts.js";
import { FakeRuntime } from "../runtimes/fake/fake-runtime.js";
import { readSettings } from "../runtimes/hypeman/settings.js";
import { findInstallation } from "../runtimes/microvm/installation.js";
import { MicrovmRuntime } from "../runtimes/microvm/microvm-runtime.js";
import { findRunsc } from "../runtimes/runsc/binary.js";
import { RunscRuntime } from "../runtimes/runsc/runsc-runtime.js";
import type { Runtime } from "../runtimes/runtime.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";
import type { VolumeStore } from "../volumes/volume-store.js";
import type { DataDir } from "./data-dir.js";

export interface RuntimeOptions {
  /**
   * The runtimes to offer, the default first.
   * Without any, each one with walls that works is offered, and `fake` to an instance that names it.
   */
  runtime?: string[];
  /** The runsc that cold boots take. The default is the one that `barista setup` installed. */
  runsc?: string;
  /** Whether microVMs may use KVM. The default is to try it. */
  kvm?: boolean;
  /** The one that hypeman's new VMs get. The default is the server's own. */
  hypervisor?: string;
  /** A folder that `barista bundle` wrote. The default is to make the bundle from this host. */
  guestBundle?: string;
}

/** What the runtimes of one node have in common. */
export interface Shared {
  nodeId: string;
  dataDir: DataDir;
  journal: Journal;
  bundles: BundleStore;
  images: ImageStore;
  snapshots: SnapshotStore;
  volumes: VolumeStore;
  room: Room;
  /** Brings the node's network up, which only a runtime that uses it may ask of the host. */
  openNetwork(): Promise<Network>;
  log: Logger;
}

type Opener = (
  options: RuntimeOptions,
  shared: Shared & { guest: BundleFiles },
) => Promise<Runtime>;

/** In the order of preference. Each throws if its runtime cannot be used. */
const OPENERS: Record<string, Opener> = {
  async runsc(options, shared) {
    const binary = await findRunsc(options.runsc);
    const instancesDir = shared.dataDir.file("instances");
    return RunscRuntime.open({
      ...shared,
      binary,
      instancesDir,
      network: await shared.openNetwork(),
    });
  },

  async microvm({ kvm = true }, shared) {
    return MicrovmRuntime.open({
      ...shared,
      kvm,
      installation: await findInstallation(),
      instancesDir: shared.dataDir.file("instances"),
      network: await shared.openNetwork(),
    });
  },

  async hypeman({ hypervisor }, shared) {
    const settings = readSettings(process.env, hypervisor);
    // No program that the node runs needs it.
    delete process.env.HYPEMAN_API_KEY;
    // Its maker of certificates is slow to load, and most nodes have no use for it.
    const { HypemanRuntime } = await import("../runtimes/hypeman/hypeman-runtime.js");
    return HypemanRuntime.open({
      ...shared,
      settings,
      instancesDir: shared.dataDir.file("instances"),
      scratchDir: shared.dataDir.file("hypeman-scratch"),
    });
  },

  // It has no walls, so it is never a fallback, and Docker is asked nothing until somebody names it.
  async fake({ runtime: named = [] }, shared) {
    const needsNaming = !named.includes("fake");
    const isInUse = hasInstances(shared.journal, "fake");
    // Instances must not be stranded because the node came up before Docker did.
    if (!needsNaming && !isInUse) await checkEngine();
    return FakeRuntime.open({
      ...shared,
      needsNaming,
      isDormant: needsNaming && !isInUse,
      scratchDir: shared.dataDir.file("docker-scratch"),
    });
  },
};

const NO_RUNTIME_ADVICE =
  'Run "sudo barista setup" to install runsc, and "sudo barista doctor" to check the host. To develop against Docker, which gives instances no walls, start the node with --runtime fake.';

/** The runtimes that work on this host, the default first. */
export async function openRuntimes(options: RuntimeOptions, shared: Shared): Promise<Runtime[]> {
  const named = options.runtime ?? [];
  const wanted = [...new Set(named.length > 0 ? named : Object.keys(OPENERS))];
  const openers = wanted.map((name) => ({ name, open: openerOf(name) }));
  const guest = await (options.guestBundle ? readGuestFolder(options.guestBundle) : guestFiles());

  const runtimes: Runtime[] = [];
  const reasons: string[] = [];
  for (const { name, open } of openers) {
    try {
      runtimes.push(await open(options, { ...shared, guest }));
    } catch (error) {
      reasons.push(`\n  ${name}: ${messageOf(error)}`);
      // Most hosts have only runsc, and miss no other.
      const level = named.length > 0 || runtimes.length === 0 ? "warn" : "info";
      shared.log[level]({ runtime: name, error: messageOf(error) }, "runtime not offered");
    }
  }
  if (runtimes.some((it) => !it.isDormant)) return runtimes;
  const message = `This node has no runtime that works.${reasons.join("")}\n${NO_RUNTIME_ADVICE}`;
  throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
}

function openerOf(name: string): Opener {
  const opener = Object.hasOwn(OPENERS, name) && OPENERS[name];
  if (opener) return opener;
  throw invalid(`There is no runtime "${name}". Name one of: ${Object.keys(OPENERS).join(", ")}.`);
}

function hasInstances(journal: Journal, runtime: string): boolean {
  for (const { instance } of journal.read.scanInstances(EXISTING_STATES)) {
    if (instance.runtime === runtime) return true;
  }
  return false;
}
