import { existsSync } from "node:fs";
import { chmod, readFile } from "node:fs/promises";
import { readIfPresent, writeDurably } from "../host/files.js";
import { pollUntil } from "../host/processes.js";
import { run } from "../host/programs.js";
import { hostError, type Say } from "./report.js";

const UNIT_PATH = "/etc/systemd/system/barista.service";
const PACKAGED_UNIT = new URL("../../packaging/barista.service", import.meta.url);
const HEADING = '# "barista setup --service" replaces this file. Use "systemctl edit barista".\n';
/** A node stops within 20 s. Its first start may copy and pack a bundle on a slow disk. */
const START_TIMEOUT_MS = 300_000;

export interface ServiceOptions {
  /** The absolute paths of Node.js and of Barista's program. */
  command: string[];
  /** The absolute path of a runsc that was named, which the service is then to use too. */
  runsc?: string;
}

export function requireSystemd(): void {
  if (existsSync("/run/systemd/system")) return;
  throw hostError('This host does not run systemd. Have its own init system run "barista serve".');
}

/** Writes the unit, and starts it now and at every boot. A restart leaves sandboxes running. */
export async function installService(options: ServiceOptions, say: Say): Promise<void> {
  await writeUnit(UNIT_PATH, options);
  await run("systemctl", ["daemon-reload"]);
  await run("systemctl", ["enable", "barista"]);
  await run("systemctl", ["restart", "barista"], { timeoutMs: START_TIMEOUT_MS });
  await untilListening();
  say('The service "barista" is running, and starts at boot.');
}

export async function writeUnit(path: string, { command, runsc }: ServiceOptions): Promise<void> {
  const packaged = await readFile(PACKAGED_UNIT, "utf8");
  const present = (await readIfPresent(path)) ?? "";
  // An edit may name the data directory, and a node without it would seem to have lost everything.
  const edit = present.split("\n").find((line) => /^\s*\w/.test(line) && !packaged.includes(line));
  if (edit && !present.startsWith(HEADING)) {
    throw hostError(
      `${path} has a line of your own: ${edit}. Move your changes to /etc/default/barista or ` +
        'to "systemctl edit barista", delete the file, and run setup again.',
    );
  }
  // In a command, though not in a variable, systemd also expands a dollar sign.
  const barista = command.map((word) => quoted(word).replaceAll("$", "$$$$")).join(" ");
  const environment = runsc ? `Environment=${quoted(`BARISTA_RUNSC=${runsc}`)}\n` : "";
  const unit = packaged
    .replace("ExecStart=barista", () => `${environment}ExecStart=${barista}`)
    .replace("exec barista drain'", () => `exec "$$@" drain' sh ${barista}`);
  await writeDurably(path, HEADING + unit);
  await chmod(path, 0o644);
}

/** systemd reads C's escapes, as JSON writes them, and takes a percent sign for a specifier. */
function quoted(word: string): string {
  return JSON.stringify(word).replaceAll("%", "%%");
}

/** The log tells, since only the unit and its drop-ins know where the node listens. */
export async function untilListening(): Promise<void> {
  const show = async (property: string) =>
    (await run("systemctl", ["show", "--value", `--property=${property}`, "barista"])).trim();
  const invocation = await show("InvocationID");
  const log = () => run("journalctl", ["--output=cat", `_SYSTEMD_INVOCATION_ID=${invocation}`]);
  await pollUntil("the service to listen", START_TIMEOUT_MS, async () => {
    // NRestarts would not do: a restart by hand may keep the count of an earlier loop of failures.
    const isRunning = (await show("SubState")) === "running";
    const isUp = isRunning && (await show("InvocationID")) === invocation;
    const said = await log();
    if (isUp) return /^LISTENING /m.test(said);
    const lastLine = said.trim().split("\n").at(-1);
    throw hostError(`The service did not start. See "journalctl -u barista". ${lastLine}`);
  });
}
