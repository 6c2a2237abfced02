import type { Command } from "commander";
import type { SizeOptions } from "../sdk/index.js";
import { wholeNumber } from "./values.js";

export function withSizeOptions(verb: Command): Command {
  return verb
    .option("--vcpu <count>", "the number of CPUs", wholeNumber(0))
    .option("--mem-mib <mib>", "the memory limit", wholeNumber(0))
    .option("--disk-mib <mib>", "the size of its writable disk", wholeNumber(0));
}

export function sizeOptions({ vcpu, memMib, diskMib }: SizeOptions): SizeOptions {
  return { vcpu, memMib, diskMib };
}
