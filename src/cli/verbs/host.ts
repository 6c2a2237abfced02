import type { Command } from "commander";
import { DEFAULT_SOCKET } from "../../core/address.js";

const collect = (value: string, earlier: string[] = []) => [...earlier, value];

export function addHostVerbs(program: Command): void {
  program
    .command("serve")
    .option("--data-dir <dir>", "where the node keeps everything", "/var/lib/barista")
    .option("--listen <address>", "PATH or HOST:PORT", collect)
    .option("--allow-anonymous", "ask no token of callers on loopback", false)
    .option("--runsc <path>", "the runsc program")
    .option("--subnet <cidr>", "the range of the instances' addresses")
    .option("--dns <address>", "a name server for instances", collect)
    .action(async (flags) => {
      const { serve } = await import("../../node/serve.js");
      await serve({ ...flags, listen: flags.listen ?? [DEFAULT_SOCKET], dns: flags.dns ?? [] });
    });
}
