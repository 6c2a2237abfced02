import { resolve } from "node:path";
import type { Command } from "commander";
import { formatAddress, parseAddress } from "../../core/address.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { readHidden } from "../hidden-input.js";
import { forgetLogin, loginPath, saveLogin } from "../saved-login.js";

export function addLoginVerbs(program: Command, context: Context): void {
  program
    .command("login")
    .description("read a key from stdin, and save it with the node's address for later commands")
    .argument("[node]", "HOST:PORT (default: that of --node or $BARISTA_NODE)")
    .action(async (given: string | undefined) => {
      const { node: flag, caFile = process.env.BARISTA_CA_FILE } = context.flags;
      const address = given ?? flag ?? process.env.BARISTA_NODE;
      if (!address) throw new UsageError("Name the node, as in: barista login HOST:PORT");
      const node = formatAddress(parseAddress(address));
      const token = context.tokenFromFile() ?? (await readHidden("Key: "));
      if (!token)
        throw new UsageError(
          'Give a key on stdin. The node\'s administrator makes one with "barista key create".',
        );
      const login = { node, token, caFile: caFile ? resolve(caFile) : undefined };
      const { name: project } = await (await context.client(login)).project();
      await saveLogin(login);
      context.print(
        { node, project },
        `Logged in to ${node}, in the project ${project}. The key is in ${loginPath()}.`,
      );
    });

  program.command("logout").description("forget the saved key").action(forgetLogin);
}
