// A command writes to a file in its sandbox, so its output is whole however long it is, and outlasts this server.
import { stripVTControlCharacters } from "node:util";
import { Code } from "@connectrpc/connect";
import type { McpServer } from "@modelcontextprotocol/server";
import { ulid } from "ulid";
import { z } from "zod";
import { anyOf } from "../client/aborts.js";
import { BaristaError } from "../core/errors.js";
import type { InstanceHandle } from "../sdk/index.js";
import type { Sandboxes } from "./sandboxes.js";
import { PAGE_BYTES, readPage } from "./text.js";
import { addTool, SANDBOX } from "./tool.js";

/** Most clients give up on a tool after a minute. */
const WAIT = z
  .number()
  .min(0)
  .max(600)
  .default(45)
  .describe("How many seconds to wait for the command to end.");
const COMMAND_ID = z
  .string()
  .trim()
  .toUpperCase()
  .regex(/^[0-9A-Z]{26}$/, "Give the command_id from run_command.");
const SCRIPT = 'exec >"$0" 2>&1; command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"';
const HEAD_BYTES = PAGE_BYTES / 4;

const logOf = (id: string) => `/tmp/barista-${id}.log`;

/** Says how the command has ended, once it has or the time is up. */
async function outcomeOf(
  box: InstanceHandle,
  id: string,
  seconds: number,
  signal: AbortSignal,
): Promise<string> {
  try {
    await using command = await box.attach(id, { signal });
    // The shell's own complaint, if it could not open the file.
    const complaint = [command.stdout, command.stderr].map((it) => it.toArray());
    const patience = anyOf(signal, AbortSignal.timeout(Math.max(100, Math.round(seconds * 1000))));
    const exit = await command
      .wait({ signal: patience })
      .catch((error) => (patience.aborted ? undefined : Promise.reject(error)));
    if (!exit)
      return "Still running. Call read_command_output to wait for it, or kill_command to end it.";
    const said = Buffer.concat((await Promise.all(complaint)).flat())
      .toString()
      .slice(0, 1000);
    return `Exit code ${exit.code}. ${exit.killReason} ${said}`.replace(/ +/g, " ").trim();
  } catch (error) {
    if (BaristaError.from(error).code !== Code.NotFound) throw error;
    return "It is not running, and its exit code is no longer known.";
  }
}

/** The start and the end of long output, since that is where a command says what went wrong. */
async function summaryOf(box: InstanceHandle, id: string, signal: AbortSignal): Promise<string> {
  const { exists, sizeBytes } = await box.files.stat(logOf(id), { signal });
  if (!exists)
    return `[Its output is unknown, because ${logOf(id)} is missing. Keep that file when you clean /tmp.]`;
  const size = Number(sizeBytes);
  if (size === 0) return "";
  if (size <= PAGE_BYTES) return (await readPage(box, logOf(id), 0, PAGE_BYTES, signal)).text;
  const tailAt = size - (PAGE_BYTES - HEAD_BYTES);
  const head = await readPage(box, logOf(id), 0, HEAD_BYTES, signal);
  const tail = await readPage(box, logOf(id), tailAt, size - tailAt, signal);
  return `${head.text}\n[${tailAt - head.end} bytes are left out. Call read_command_output with offset ${head.end} for them.]\n${tail.text}`;
}

const report = (id: string, outcome: string, output: string) =>
  `command_id: ${id}\n${outcome}\n${stripVTControlCharacters(output) || "(no output)"}`;

export function addCommandTools(server: McpServer, sandboxes: Sandboxes): void {
  addTool(
    server,
    "run_command",
    {
      description:
        "Runs a shell command in a sandbox, and returns its exit code and its output, stdout and stderr together. Each call has a new shell and no input. A command that outlasts the wait goes on in the background.",
      effect: "destroys",
      input: {
        sandbox: SANDBOX,
        command: z.string().min(1),
        workdir: z.string().optional().describe("The default is the image's working folder."),
        env: z.record(z.string(), z.string()).optional(),
        background: z.boolean().optional().describe("Returns at once. Use it for servers."),
        wait_seconds: WAIT,
      },
    },
    async ({ sandbox, command, workdir, env, background, wait_seconds }, signal) => {
      const [box, id] = [await sandboxes.use(sandbox), ulid()];
      await box.spawnDetached(["/bin/sh", "-c", SCRIPT, logOf(id), command], {
        id,
        workdir,
        env,
        signal,
      });
      const outcome = await outcomeOf(box, id, background ? 0 : wait_seconds, signal);
      return report(id, outcome, await summaryOf(box, id, signal));
    },
  );

  addTool(
    server,
    "read_command_output",
    {
      description:
        "Reads on in a command's output, and says whether it has ended. It can wait for that.",
      effect: "reads",
      input: {
        sandbox: SANDBOX,
        command_id: COMMAND_ID,
        offset: z
          .number()
          .int()
          .min(0)
          .optional()
          .describe("The byte to begin at. The default gives the start and the end."),
        wait_seconds: WAIT.default(0),
      },
    },
    async ({ sandbox, command_id: id, offset, wait_seconds }, signal) => {
      const box = await sandboxes.use(sandbox);
      if (!(await box.files.stat(logOf(id), { signal })).exists)
        throw new Error(
          `This sandbox has no output of the command ${id}. Check the id, or run the command again.`,
        );
      const outcome = await outcomeOf(box, id, wait_seconds, signal);
      if (offset === undefined) return report(id, outcome, await summaryOf(box, id, signal));
      const { text, end, hasMore } = await readPage(box, logOf(id), offset, PAGE_BYTES, signal);
      return report(
        id,
        outcome,
        `${text}\n[${hasMore ? "There is more" : "That is all so far"}. The next offset is ${end}.]`,
      );
    },
  );

  addTool(
    server,
    "kill_command",
    {
      description: "Kills a command, and all that it has started.",
      effect: "destroys",
      input: { sandbox: SANDBOX, command_id: COMMAND_ID },
    },
    async ({ sandbox, command_id: id }, signal) => {
      const box = await sandboxes.use(sandbox);
      await box.kill(id, "SIGKILL", { signal });
      return outcomeOf(box, id, 10, signal);
    },
  );
}
