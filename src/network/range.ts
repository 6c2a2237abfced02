import { isIPv4 } from "node:net";
import { invalid } from "../core/errors.js";

export function numberOf(address: string): number {
  return address.split(".").reduce((sum, part) => sum * 256 + Number(part), 0);
}

/** A range of IPv4 addresses. It prints itself from numbers, so no caller's text reaches a rule. */
export class Range {
  private constructor(
    private readonly first: number,
    readonly prefix: number,
  ) {}

  /** Reads `10.0.0.0/8`, or one address. */
  static parse(text: string): Range {
    const [, address = "", prefix = "32"] =
      /^([\d.]+)(?:\/(3[0-2]|[12]?\d))?$/.exec(text.trim()) ?? [];
    if (!isIPv4(address)) {
      const hint = /:.*:/.test(text) ? "Instances have no IPv6. " : "";
      throw invalid(
        `${JSON.stringify(text.slice(0, 60))} is not an IPv4 range. ${hint}Give one such as 10.0.0.0/8, or one address.`,
      );
    }
    const value = numberOf(address);
    const range = new Range(value - (value % 2 ** (32 - Number(prefix))), Number(prefix));
    if (range.first === value) return range;
    throw invalid(
      `${address}/${prefix} has host bits set. Give ${range} for the range, or ${address} for the one address.`,
    );
  }

  get size(): number {
    return 2 ** (32 - this.prefix);
  }

  address(index: number): string {
    return [24, 16, 8, 0].map((shift) => ((this.first + index) >>> shift) & 255).join(".");
  }

  holds(other: Range): boolean {
    return other.first >= this.first && other.first + other.size <= this.first + this.size;
  }

  toString(): string {
    return `${this.address(0)}/${this.prefix}`;
  }
}
