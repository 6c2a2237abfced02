import { randomInt } from "node:crypto";
import { invalid } from "../core/errors.js";
import { run } from "../host/programs.js";
import { Range } from "./range.js";

/** The first addresses are the node's: the gateway, and two that a guest's memory may know as resolvers. */
export const NODE_ADDRESSES = 3;

/** A range of IPv4 addresses, from which each instance has one. */
export class Subnet {
  readonly range: Range;

  constructor(readonly cidr: string) {
    if (!/^[\d.]+\/(1[6-9]|2[0-8])$/.test(cidr)) {
      throw invalid(`"${cidr}" is not an IPv4 network from /16 to /28, such as 198.18.0.0/19.`);
    }
    this.range = Range.parse(cidr);
  }

  /** Takes a part of the range that is set aside for benchmarks, and that no route here overlaps. */
  static async choose(claim: (subnet: Subnet) => Promise<boolean>): Promise<Subnet> {
    const routes: { dst: string }[] = JSON.parse(await run("ip", ["-4", "-json", "route"]));
    const routed = routes.map(({ dst }) => dst).filter((dst) => /^198\.1[89]\./.test(dst));
    const free = Array.from(
      { length: 16 },
      (_, n) => `198.${18 + (n >> 3)}.${(n % 8) * 32}.0/19`,
    ).filter((cidr) => !routed.some((route) => overlap(cidr, route)));
    // A random choice keeps clear of nodes that are not running just now, most of the time.
    const start = randomInt(free.length || 1);
    for (const cidr of [...free.slice(start), ...free.slice(0, start)]) {
      if (await claim(new Subnet(cidr))) return new Subnet(cidr);
    }
    throw invalid("This host already routes 198.18.0.0/15. Give a free range with --subnet.");
  }

  get gateway(): string {
    return this.address(1);
  }

  address(index: number): string {
    return this.range.address(index);
  }

  /** How many instances can have an address at once. */
  get capacity(): number {
    return this.range.size - NODE_ADDRESSES - 2;
  }

  /** A free address. The search starts anywhere, so that a fresh instance rarely follows an old one. */
  allocate(isTaken: (address: string) => boolean): string {
    const start = randomInt(this.capacity);
    for (let n = 0; n < this.capacity; n++) {
      const address = this.address(NODE_ADDRESSES + 1 + ((start + n) % this.capacity));
      if (!isTaken(address)) return address;
    }
    throw new Error(`Invariant broken: ${this.cidr} has no free address.`);
  }
}

function overlap(one: string, other: string): boolean {
  const [a, b] = [Range.parse(one), Range.parse(other)];
  return a.holds(b) || b.holds(a);
}
