import { randomInt } from "node:crypto";
import { readFileSync } from "node:fs";
import { messageOf } from "../../../src/core/errors.js";
import { pollUntil } from "../../../src/host/processes.js";
import { run } from "../../../src/host/programs.js";
import { Range } from "../../../src/network/range.js";

export interface Port {
  ip: string;
  mac: string;
  /** Commands for `ip -batch` on the host, which has the guest's namespace on descriptor 4. */
  host: string;
  /** Commands for `ip -batch` in the guest's namespace. */
  guest: string;
}

const lines = (...commands: string[]) => `${commands.join("\n")}\n`;
const ip = (...commands: string[]) => run("ip", ["-batch", "-"], { input: lines(...commands) });
const up = (link: string) => [`link set ${link} addrgenmode none`, `link set ${link} up`];
const macOf = (address: string) =>
  [2, 0, ...address.split(".")].map((part) => Number(part).toString(16).padStart(2, "0")).join(":");

/** The one bridge that all VMs share. It leads to the host and no further. */
export class Network {
  readonly gateway: string;
  #ports = 0;

  private constructor(
    readonly range: Range,
    private readonly bridge: string,
  ) {
    this.gateway = range.address(1);
  }

  static async create(): Promise<Network> {
    const routes: { dst: string }[] = JSON.parse(await run("ip", ["-4", "-json", "route"]));
    const taken = routes
      .filter(({ dst }) => dst.startsWith("10."))
      .map(({ dst }) => Range.parse(dst));
    for (let tries = 0; tries < 20; tries++) {
      const octets = Buffer.of(randomInt(128, 250), randomInt(16) * 16);
      const range = Range.parse(`10.${octets.join(".")}.0/20`);
      if (taken.some((other) => other.holds(range) || range.holds(other))) continue;
      // The range is in the bridge's name, so two workers cannot both take it.
      const network = new Network(range, `testh${octets.toString("hex")}`);
      if (await network.#claim()) return network;
    }
    throw new Error("No range in 10.0.0.0/8 is free.");
  }

  /** An address serves one sandbox only, so a client that remembers one reaches nothing. */
  newPort(): Port {
    const { bridge, range } = this;
    const link = `${bridge}p${++this.#ports}`;
    const address = range.address(this.#ports + 1);
    const mac = macOf(address);
    const peer = `peer name eth0 address ${mac} netns /proc/self/fd/4`;
    return {
      ip: address,
      mac,
      host: lines(`link add name ${link} master ${bridge} type veth ${peer}`, ...up(link)),
      // There is no default route, since an old gVisor cannot save a connection that gets no answer.
      guest: lines(
        "link set lo up",
        `address add ${address}/${range.prefix} dev eth0`,
        ...up("eth0"),
      ),
    };
  }

  async close(): Promise<void> {
    await ip(`link delete ${this.bridge}a`, `link delete ${this.bridge}`);
    // The other ports go with their namespaces, a moment after the sandboxes.
    const isGone = async () => !readFileSync("/proc/self/net/dev", "utf8").includes(this.bridge);
    await pollUntil("the links of the VMs to go", 60_000, isGone);
  }

  async #claim(): Promise<boolean> {
    const { bridge, gateway, range } = this;
    try {
      await ip(
        `link add name ${bridge} address ${macOf(gateway)} type bridge mcast_snooping 0`,
        `address add ${gateway}/${range.prefix} dev ${bridge}`,
        // A bridge with no port loses its carrier, and can take a second to get it back.
        `link add name ${bridge}a master ${bridge} type veth peer name ${bridge}b`,
        ...[bridge, `${bridge}a`, `${bridge}b`].flatMap(up),
      );
      return true;
    } catch (error) {
      if (messageOf(error).includes("File exists")) return false;
      throw error;
    }
  }
}
