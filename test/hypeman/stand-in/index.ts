// A stand-in for the hypeman daemon, which needs KVM. It speaks hypeman's API, with the quirks that
// real servers are known to have, and runs each "VM" as a gVisor sandbox.
import { randomBytes } from "node:crypto";
import { mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { readIfPresent, remove } from "../../../src/host/files.js";
import { findRunsc } from "../../../src/runtimes/runsc/binary.js";
import { capabilityRoutes } from "./capabilities.js";
import type { Hypervisor } from "./create-request.js";
import { Disks } from "./disk.js";
import { Images } from "./images.js";
import { Instances } from "./instances.js";
import { Network } from "./network.js";
import { Registry } from "./registry.js";
import { CONSOLE_FILE } from "./sandbox.js";
import { type LoggedRequest, Server } from "./server.js";
import { Snapshots } from "./snapshots.js";
import { defaultSwitches, type Switches } from "./switches.js";
import { type OnVolume, Volumes } from "./volumes.js";

export interface StandInOptions {
  /** The available ones, the default first. Unless set: cloud-hypervisor, firecracker and qemu. */
  hypervisors?: Hypervisor[];
  /** Is given a volume's folder after the archive is unpacked, and before the upload is answered. */
  onVolume?: OnVolume;
}

export interface StandIn extends Switches {
  /** `http://127.0.0.1:PORT`. */
  readonly url: string;
  readonly apiKey: string;
  /** An address of the host that guests can reach. */
  readonly gateway: string;
  /** Every request so far, oldest first. */
  readonly requests: LoggedRequest[];
  /** The host processes of a VM, by hypeman's id. It has none when Stopped, in Standby or deleted. */
  pidsOf(instanceId: string): number[];
  /** All that a VM's entrypoint has printed. */
  consoleOf(instanceId: string): Promise<string>;
  /** The VMM dies, which leaves the instance Stopped with no exit code. */
  kill(instanceId: string): Promise<void>;
  /** The daemon dies, and the VMs run on. */
  goDown(): Promise<void>;
  /** The daemon returns on the same port. */
  comeUp(): Promise<void>;
  /** Ends every VM, and removes the links and the folder. */
  close(): Promise<void>;
}

export async function startStandIn(options: StandInOptions = {}): Promise<StandIn> {
  const { hypervisors = ["cloud-hypervisor", "firecracker", "qemu"], onVolume } = options;
  const binary = await findRunsc();
  const network = await Network.create();
  const dir = await mkdtemp("/var/tmp/hypeman-");
  const disks = new Disks(dir);
  await disks.prepare();

  const switches = defaultSwitches();
  const images = new Images(join(dir, "pulled"), switches);
  const volumes = new Volumes(join(dir, "volumes"), switches, onVolume);
  const host = { dir, binary, disks, images, network, switches, volumes };
  const instances = new Instances(host, hypervisors);
  const routes = {
    ...capabilityRoutes(host, hypervisors),
    ...images.routes,
    ...volumes.routes,
    ...instances.routes,
    ...new Snapshots(join(dir, "snapshots"), instances, switches).routes,
    ...new Registry(join(dir, "pushed"), images).routes,
  };
  const apiKey = randomBytes(24).toString("hex");
  const server = new Server(
    routes,
    (authorization) => switches.withoutAuthentication || authorization === `Bearer ${apiKey}`,
    (path) => {
      const isLast = path.endsWith(`/${switches.diesAfter}`);
      if (isLast) switches.diesAfter = undefined;
      return isLast;
    },
  );
  await server.listen();

  let closed: Promise<void> | undefined;
  async function close() {
    await server.stop();
    await server.idle();
    await Promise.all([images.close(), instances.close()]);
    await Promise.all([network.close(), remove(dir)]);
  }

  // The switches and the stand-in are one object, so that a test sets them by assignment.
  return Object.assign(switches, {
    url: `http://127.0.0.1:${server.port}`,
    apiKey,
    gateway: network.gateway,
    requests: server.requests,
    pidsOf: (id: string) => instances.withId(id)?.pids() ?? [],
    consoleOf: async (id: string) =>
      (await readIfPresent(join(instances.find(id).dir, CONSOLE_FILE))) ?? "",
    kill: (id: string) => instances.find(id).crash(),
    goDown: () => server.stop(),
    comeUp: () => server.listen(),
    close: () => (closed ??= close()),
  });
}
