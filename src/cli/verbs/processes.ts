import { pipeline } from "node:stream/promises";
import type { Command } from "commander";
import { hasErrno } from "../../core/errors.js";
import { exitCodeFor } from "../../core/exit-code.js";
import { sizeText } from "../../core/texts.js";
import type { ProcessInfo } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { table, timeText } from "../text.js";
import { word } from "../values.js";

export function addProcessVerbs(program: Command, context: Context): void {
  const verb = (name: string, description: string) =>
    program.command(name).description(description).argument("<instance>", "an id or a name");

  verb("ps", "list the running commands, and those whose exit no client has seen")
    .option("-a, --all", "include all recently ended commands")
    .action(async (idOrName: string, { all }: { all?: boolean }) => {
      const known = await (await context.instance(idOrName)).processes();
      const shown = known.filter(({ collected }) => all || !collected);
      context.print(shown.map(processJson), processTable(shown));
    });

  verb("kill", "send a signal to a command and its descendants")
    .argument("<command-id>", "as exec -d or ps prints it", word)
    .option("-s, --signal <signal>", "a name or a number", "TERM")
    .action(async (idOrName: string, id: string, { signal }: { signal: string }) => {
      await (await context.instance(idOrName)).kill(id, signal);
    });

  verb("logs", "print the workload's latest output, also while it is paused or stopped")
    .option("-f, --follow", "keep printing until the instance stops")
    .action(async (idOrName: string, { follow }: { follow?: boolean }) => {
      const logs = (await context.instance(idOrName)).logs({ follow });
      await pipeline(logs, process.stdout, { end: false }).catch((error) => {
        if (!hasErrno(error, "EPIPE")) throw error;
        process.exit(exitCodeFor("SIGPIPE"));
      });
    });
}

function processJson(info: ProcessInfo) {
  return {
    process_id: info.processId,
    command: info.commandLine,
    pid: info.pid,
    tty: info.pty,
    running: !info.exit,
    exit_code: info.exit?.code ?? null,
    output_bytes: Number(info.outputBytes),
    clients: info.clients,
    started_at: info.startedAt ? Number(info.startedAt.seconds) : null,
  };
}

function processTable(processes: ProcessInfo[]): string {
  const rows = processes.map(
    ({ processId, pid, exit, clients, outputBytes, startedAt, commandLine }) => [
      processId,
      String(pid),
      exit ? `exited ${exit.code}` : clients > 0 ? "attached" : "running",
      sizeText(outputBytes),
      timeText(startedAt) ?? "",
      commandLine,
    ],
  );
  return table([["ID", "PID", "STATE", "OUTPUT", "STARTED", "COMMAND"], ...rows]);
}
