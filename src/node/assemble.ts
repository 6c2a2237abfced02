import { getServers } from "node:dns";
import { readFile } from "node:fs/promises";
import { isIPv4 } from "node:net";
import { availableParallelism } from "node:os";
import type { Logger } from "pino";
import { BundleStore } from "../bundles/index.js";
import { openGuestChannel } from "../channel/guest-channel.js";
import { systemClock } from "../core/clock.js";
import { invalid } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { cpuClass } from "../core/snapshot-keys.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { ARCH } from "../host/machine.js";
import { ImageStore } from "../images/image-store.js";
import { Journal } from "../journal/journal.js";
import { Network } from "../network/network.js";
import { Subnet } from "../network/subnet.js";
import { updateFirewall } from "../operations/prepare.js";
import { Sandboxes } from "../operations/sandboxes.js";
import type { Services } from "../operations/services.js";
import { findRunsc } from "../runtimes/runsc/binary.js";
import { RunscRuntime } from "../runtimes/runsc/runsc-runtime.js";
import { SnapshotStore } from "../snapshots/snapshot-store.js";
import type { DataDir } from "./data-dir.js";

export interface NodeOptions {
  /** The runsc that cold boots take. The default is the one that `barista setup` installed. */
  runsc?: string;
  /** The instances' addresses. It is chosen at the first start, and then kept. */
  subnet?: string;
  /** The resolvers that instances use. The default is the host's own. */
  dns: string[];
}

export interface AssembledNode {
  nodeId: string;
  services: Services;
  /** Lets go of all that running sandboxes do not need. */
  close(): Promise<void>;
}

/** Opens the stores in a data directory, and brings up the network and the runtimes. */
export async function assemble(
  dataDir: DataDir,
  options: NodeOptions,
  log: Logger,
): Promise<AssembledNode> {
  const binary = await findRunsc(options.runsc);
  const journal = Journal.open(dataDir.file("journal.db"), systemClock);
  const nodeId = await journal.settled("node_id", newId);
  const network = new Network(nodeId, await subnetOf(journal, options), resolversOf(options, log));
  await network.up();

  const images = new ImageStore(dataDir.file("images"));
  await images.clearUnfinished();
  const bundles = new BundleStore(dataDir.file("bundles"));
  const instancesDir = dataDir.file("instances");
  const runsc = await RunscRuntime.open({ nodeId, binary, instancesDir, bundles, images, network });

  const services: Services = {
    host: {
      arch: ARCH,
      cpuClass: cpuClass(await readFile("/proc/cpuinfo", "utf8")),
      cpus: availableParallelism(),
    },
    clock: systemClock,
    log,
    journal,
    images,
    snapshots: new SnapshotStore(dataDir.file("snapshots")),
    network,
    sandboxes: new Sandboxes([runsc], openGuestChannel),
  };
  await updateFirewall(services);

  async function close(): Promise<void> {
    const running = journal.read.instances([InstanceState.RUNNING]);
    const hasSandboxes = running.length + journal.read.openOperations().length > 0;
    await journal.close();
    if (!hasSandboxes) await Promise.all([runsc.close(), network.down()]);
  }
  return { nodeId, services, close };
}

async function subnetOf(journal: Journal, options: NodeOptions): Promise<Subnet> {
  const asked = options.subnet === undefined ? undefined : new Subnet(options.subnet.trim());
  const cidr = await journal.settled("subnet", async () => (asked ?? (await Subnet.choose())).cidr);
  if (!asked || asked.cidr === cidr) return new Subnet(cidr);
  throw invalid(
    `This node's instances have addresses in ${cidr}, which cannot change. Leave out --subnet.`,
  );
}

function resolversOf({ dns }: NodeOptions, log: Logger): string[] {
  const wrong = dns.find((address) => !isIPv4(address));
  if (wrong !== undefined) throw invalid(`--dns takes an IPv4 address, and "${wrong}" is none.`);
  const resolvers = dns.length > 0 ? dns : getServers().filter((address) => isIPv4(address));
  if (resolvers.length === 0) log.warn("instances have no DNS: name an IPv4 resolver with --dns");
  return resolvers;
}
