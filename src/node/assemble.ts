import { statSync } from "node:fs";
import { isIP } from "node:net";
import { availableParallelism, freemem, totalmem } from "node:os";
import type { Logger } from "pino";
import { BundleStore } from "../bundles/index.js";
import { CapsuleStore } from "../capsules/capsule-store.js";
import { Capsules } from "../capsules/capsules.js";
import { openGuestChannel } from "../channel/guest-channel.js";
import { systemClock } from "../core/clock.js";
import { invalid } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { DEFAULT_PROJECT } from "../core/projects.js";
import { cpuClass, cpuFeatures } from "../core/snapshot-keys.js";
import { EXISTING_STATES, HOLDING_STATES } from "../core/states.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { readClaimed } from "../host/claimed-file.js";
import { DiskReserve } from "../host/disk-reserve.js";
import { namesIn, readIfPresent } from "../host/files.js";
import { ARCH } from "../host/machine.js";
import { Room } from "../host/room.js";
import { ImageStore } from "../images/image-store.js";
import { MadeImages } from "../images/made-images.js";
import { Uploads } from "../images/uploads.js";
import { Sandboxes } from "../instances/sandboxes.js";
import { Journal } from "../journal/journal.js";
import { LogStore } from "../logs/log-store.js";
import { checkNetworkPrograms, Network } from "../network/network.js";
import { isRestricted } from "../network/policy.js";
import { Subnet } from "../network/subnet.js";
import type { Runtime } from "../runtimes/runtime.js";
import { openSnapshots } from "../snapshots/index.js";
import { PageStore } from "../snapshots/pages/page-store.js";
import { keepStraySnapshots } from "../upkeep/strays.js";
import { VolumeStore } from "../volumes/volume-store.js";
import type { DataDir } from "./data-dir.js";
import { type EgressSettings, openEgress, secretKeyFile, upstreamProxyOf } from "./egress.js";
import { logJournal } from "./journal-log.js";
import { openRuntimes, type RuntimeOptions } from "./runtimes.js";
import type { Store } from "./store.js";
import { checkNothingIsMissed, checkStoreOptions, type StoreOptions } from "./store-options.js";
import type { NodeParts, WiringOptions } from "./wiring.js";
import { wire } from "./wiring.js";

const SHORT_OF_MEMORY_SHARE = 0.1;
const IMAGES_CLAIMED = "images_claimed";

export interface NodeOptions extends RuntimeOptions, WiringOptions, EgressSettings, StoreOptions {
  /** The memory that the node may give out. The default is all of the host's. */
  memoryMib?: number;
  /** The instances' addresses. It is chosen at the first start, and then kept. */
  subnet?: string;
}

export interface AssembledNode {
  nodeId: string;
  parts: NodeParts & { images: ImageStore; bundles: BundleStore; volumes: VolumeStore };
  /** Absent without a bucket. */
  store?: Store;
  /** Lets go of all that running sandboxes do not need. */
  close(): Promise<void>;
}

/** Opens the stores in a data directory, and brings up the network and the runtimes. */
export async function assemble(
  dataDir: DataDir,
  options: NodeOptions,
  log: Logger,
): Promise<AssembledNode> {
  await checkJournalIsThere(dataDir);
  // This throws for a bad one, before anything of the host is changed.
  upstreamProxyOf(options);
  checkStoreOptions(options);
  const reserve = new DiskReserve(dataDir.file("reserve"), dataDir.file("claimed"));
  const room = new Room(reserve);
  // Even opening the journal takes a little space.
  await reserve.releaseSlice();
  const journal = Journal.open(dataDir.file("journal.db"), systemClock, () =>
    reserve.releaseSlice(),
  );
  const nodeId = await journal.settled("node_id", newId);
  await checkNothingIsMissed(journal, options);
  const store =
    options.store === undefined
      ? undefined
      : await (await import("./store.js")).openStore(
          { nodeId, dataDir, journal },
          { ...options, store: options.store },
        );
  const mayHold = () => journal.read.instances([...HOLDING_STATES, InstanceState.FAILED]);
  let network: Network | undefined;
  async function openNetwork(): Promise<Network> {
    if (network) return network;
    checkResolvers(options);
    await checkNetworkPrograms();
    const subnet = await subnetOf(nodeId, journal, options);
    const opened = new Network(nodeId, subnet, (address) => isUnrestricted(journal, address));
    await opened.up(
      mayHold().filter(({ address }) => address),
      (error) => log.warn({ error }, "iptables may cut instances off"),
    );
    network = opened;
    return opened;
  }

  const claimedBytes = () => readClaimed(reserve.claimedPath);
  const images = new ImageStore(dataDir.file("images"), undefined, claimedBytes);
  const uploads = new Uploads(dataDir.file("uploads"), claimedBytes);
  const madeImages = new MadeImages(images);
  await Promise.all([images.clearUnfinished(), uploads.clear()]);
  await claimEarlierImages(journal, images);
  const bundles = new BundleStore(dataDir.file("bundles"));
  const pages = new PageStore(dataDir.file("pages"), reserve.claimedPath);
  const { snapshots, compactor, verifier } = openSnapshots(
    dataDir.file("snapshots"),
    pages,
    systemClock,
  );
  const volumes = new VolumeStore(dataDir.file("volumes"));
  const capsuleStore = new CapsuleStore(dataDir.file("capsules"), claimedBytes);
  const stored = journal.read.projects.capsules();
  if (journal.read.damagedRows.size === 0) await capsuleStore.keepOnly(stored);
  const { claimedPath } = reserve;
  const capsules = new Capsules({
    store: capsuleStore,
    images,
    madeImages,
    bundles,
    volumes,
    claimedPath,
  });
  const stores = { journal, images, snapshots, volumes, room };
  const shared = { ...stores, nodeId, dataDir, bundles, openNetwork, log };
  const runtimes = await openRuntimes(options, shared);
  await removeUnusedBundles(bundles, journal, runtimes);

  // A host that is not Linux has no such file, and no runtime that keeps memory.
  const features = cpuFeatures((await readIfPresent("/proc/cpuinfo")) ?? "");
  const host = {
    arch: ARCH,
    cpuClass: cpuClass(features),
    cpuFeatures: features,
    cpus: availableParallelism(),
    memMib: options.memoryMib ?? Math.floor(totalmem() / 2 ** 20),
    isShortOfMemory: () => freemem() < SHORT_OF_MEMORY_SHARE * totalmem(),
  };
  const logs = new LogStore(dataDir.file("logs"));
  const egress = network && openEgress({ nodeId, dataDir, journal, network, log }, options);
  const sandboxes = new Sandboxes(runtimes, openGuestChannel, egress && (() => egress.authority()));
  const keyFile = secretKeyFile(dataDir, options);
  const others = { uploads, compactor, verifier, logs, keyFile, madeImages, capsules };
  const parts = wire(
    { ...stores, ...others, host, clock: systemClock, log, network, egress, sandboxes },
    options,
  );
  logJournal(journal, log);
  await keepStraySnapshots(journal, snapshots);
  await parts.addresses.updateFirewall();
  // The last node may have died between a change of a policy and that of its link.
  for (const link of mayHold().filter(({ address }) => address)) await network?.regroup(link);
  await network?.startHelper(options.dns, (error) => log.warn({ error }, "network helper"));

  async function close(): Promise<void> {
    const hasSandboxes = mayHold().length + journal.read.openOperations().length > 0;
    await egress?.close(hasSandboxes);
    await journal.close();
    await Promise.all(runtimes.map((runtime) => runtime.close(hasSandboxes)));
    await (hasSandboxes ? network?.leave() : network?.down());
  }
  return { nodeId, parts: { ...parts, images, bundles, volumes }, store, close };
}

/** A node with an empty journal would give out the addresses, and end the sandboxes, of the old one. */
async function checkJournalIsThere(dataDir: DataDir): Promise<void> {
  const path = dataDir.file("journal.db");
  if (statSync(path, { throwIfNoEntry: false })?.size) return;
  for (const folder of ["instances", "snapshots"].map((name) => dataDir.file(name))) {
    if ((await namesIn(folder)).length === 0) continue;
    throw invalid(
      `${path} is missing or empty, and ${folder} is not. Restore the journal, or move that folder away.`,
    );
  }
}

/** An upgrade leaves the bundles that instances and snapshots still depend on. */
async function removeUnusedBundles(bundles: BundleStore, { read }: Journal, runtimes: Runtime[]) {
  const needed = new Set([
    ...runtimes.map(({ bundleRef }) => bundleRef),
    ...Array.from(read.scanInstances(EXISTING_STATES), ({ bundleRef }) => bundleRef),
    ...Array.from(read.scanManifests(), ({ snapshot }) => snapshot.runtimeBundleRef),
  ]);
  if (read.damagedRows.size > 0) return;
  for (const ref of await bundles.list()) if (!needed.has(ref)) await bundles.remove(ref);
}

async function subnetOf(nodeId: string, journal: Journal, options: NodeOptions): Promise<Subnet> {
  const asked = options.subnet === undefined ? undefined : new Subnet(options.subnet.trim());
  const claim = (subnet: Subnet) => new Network(nodeId, subnet).claim();
  const cidr = await journal.settled("subnet", async () => {
    if (!asked) return (await Subnet.choose(claim)).cidr;
    if (await claim(asked)) return asked.cidr;
    throw invalid(`Another node on this host uses ${asked.cidr}. Give this one another --subnet.`);
  });
  if (!asked || asked.cidr === cidr) return new Subnet(cidr);
  throw invalid(
    `This node's instances have addresses in ${cidr}, which cannot change. Leave out --subnet.`,
  );
}

function isUnrestricted({ read }: Journal, address: string): boolean {
  const record = read.instanceAt(address);
  return !!record && !isRestricted(record.instance.spec);
}

/** The images that a node had before there were projects are the default project's. */
async function claimEarlierImages(journal: Journal, images: ImageStore): Promise<void> {
  if (journal.read.setting(IMAGES_CLAIMED)) return;
  const stored = await images.list();
  await journal.commit((tx) => {
    for (const image of stored) tx.projects.claimImage({ ...image, project: DEFAULT_PROJECT });
    tx.putSetting(IMAGES_CLAIMED, "yes");
  });
}

function checkResolvers({ dns }: NodeOptions): void {
  const wrong = dns.find((address) => !isIP(address));
  if (wrong !== undefined) throw invalid(`--dns takes an IP address, and "${wrong}" is none.`);
}
