import { spawn } from "node:child_process";
import { once } from "node:events";
import { resolve } from "node:path";
import { Duplex } from "node:stream";
import type { Command } from "commander";
import { hasErrno } from "../../core/errors.js";
import { exitCodeFor } from "../../core/exit-code.js";
import { DEFAULT_USER, HOST_SUFFIX } from "../../core/ssh-names.js";
import type { Context } from "../context.js";
import { trailingCommand } from "../trailing-command.js";
import { word } from "../values.js";

export function addSshVerbs(program: Command, context: Context): void {
  const ssh = program
    .command("ssh")
    .description("log in to an instance with OpenSSH's client; the image needs no sshd")
    .argument("<[user@]instance>", "an id or a name", word)
    .argument("[command...]", "a command in place of a shell")
    .option("--stdio", "be the server on stdin and stdout, as OpenSSH's ProxyCommand")
    .passThroughOptions()
    .action(async (target: string, words: string[], { stdio }) => {
      const [, user = DEFAULT_USER, host = ""] = /^(?:(.+)@)?(.*)$/s.exec(target) ?? [];
      const instance = await context.instance(
        host.endsWith(HOST_SUFFIX) ? host.slice(0, -HOST_SUFFIX.length) : host,
      );
      if (stdio) {
        const { serveSsh } = await import("../../ssh/server.js");
        await serveSsh(
          instance,
          Duplex.from({ readable: process.stdin, writable: process.stdout }),
        );
        process.exit();
      }
      const options = settings(context).flatMap(([name, value]) => ["-o", `${name}=${value}`]);
      const args = [
        "-l",
        user,
        ...options,
        "--",
        instance.id + HOST_SUFFIX,
        ...trailingCommand(ssh, words),
      ];
      const [code, signal] = await once(spawn("ssh", args, { stdio: "inherit" }), "exit").catch(
        (error) => {
          throw hasErrno(error, "ENOENT")
            ? new Error("There is no ssh here. Install OpenSSH's client.")
            : error;
        },
      );
      process.exitCode = code ?? exitCodeFor(signal);
    });

  program
    .command("ssh-config")
    .description(
      `print settings for ~/.ssh/config that let ssh, scp, rsync and editors reach INSTANCE${HOST_SUFFIX}`,
    )
    .argument("[instance]", "an id or a name, which then serves as a host's name too", word)
    .action((idOrName?: string) => {
      const hosts = idOrName ? `${idOrName} ${idOrName}${HOST_SUFFIX}` : `*${HOST_SUFFIX}`;
      const lines = settings(context).map((pair) => `  ${pair.join(" ")}`);
      const config = [`Host ${hosts}`, ...lines].join("\n");
      context.print({ config }, config);
    });
}

/** The server runs on this machine and reaches the node with the user's own key, so it has no keys of its own. */
function settings({ flags }: Context): [string, string][] {
  const { BARISTA_NODE, BARISTA_PROJECT, BARISTA_CA_FILE } = process.env;
  const {
    node = BARISTA_NODE,
    project = BARISTA_PROJECT,
    caFile = BARISTA_CA_FILE,
    tokenFile,
  } = flags;
  const access = Object.entries({
    "--node": node?.startsWith(".") ? resolve(node) : node,
    "--project": project,
    "--ca-file": caFile && resolve(caFile),
    "--token-file": tokenFile && resolve(tokenFile),
  }).flatMap(([flag, value]) => (value ? [flag, value] : []));
  const command = [process.execPath, process.argv[1] ?? "barista", "ssh", ...access, "--stdio"];
  // A shell runs the line, after OpenSSH has filled in what begins with %.
  const quoted = command.map((it) => `'${it.replaceAll("'", `'\\''`).replaceAll("%", "%%")}'`);
  return [
    ["ProxyCommand", `${quoted.join(" ")} '%h'`],
    ["User", DEFAULT_USER],
    ["StrictHostKeyChecking", "no"],
    ["UserKnownHostsFile", "/dev/null"],
    ["LogLevel", "ERROR"],
  ];
}
