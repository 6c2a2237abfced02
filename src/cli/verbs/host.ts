// These verbs load their code when they run, so that the client verbs load nothing of the server.

import { type Command, Option } from "commander";
import { DEFAULT_SOCKET, parseAddress } from "../../core/address.js";
import { messageOf } from "../../core/errors.js";
import { exitCodeFor } from "../../core/exit-code.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { storeOptions, withStoreOptions } from "../store-options.js";
import { table } from "../text.js";
import { duration } from "../times.js";
import { each, ratio, wholeNumber } from "../values.js";

const HOUR_SECONDS = 3600;
const WEEK_SECONDS = 7 * 86_400;

const say = (line: string) => void process.stdout.write(`${line}\n`);

export function addHostVerbs(program: Command, context: Context): void {
  program
    .command("setup")
    .description("install the programs that a node needs")
    .option("--from-distribution", "install gVisor from apt instead of its own download site")
    .option("--microvm", "also install QEMU and a guest kernel, for the microvm runtime")
    .option("--service", "also install the systemd unit, and start or restart it")
    .action(async (flags: Record<string, boolean>) => {
      const { fromDistribution = false, microvm = false, service = false } = flags;
      const { setup } = await import("../../setup/setup.js");
      await setup({ fromDistribution, microvm, service, say });
    });

  program
    .command("doctor")
    .description("check the host, with a real pause and resume, and name the fix for each failure")
    .action(async () => {
      const { doctor } = await import("../../demo/launch.js");
      await untilInterrupted(async (signal) => {
        const checks = await doctor(signal);
        const rows = checks.map(({ ok, check, detail }) => [ok ? "ok" : "FAILED", check, detail]);
        context.print(checks, table(rows));
        if (checks.some(({ ok }) => !ok)) process.exitCode = 1;
      });
    });

  program
    .command("demo")
    .description("pause and resume an agent in mid-conversation, on a temporary node")
    .action(async () => {
      requireRoot("demo");
      const { demo } = await import("../../demo/launch.js");
      await untilInterrupted((signal) => demo(say, signal));
    });

  program
    .command("bundle")
    .description("write the guest bundle, for serve --guest-bundle on a host that is not Linux")
    .argument("<dir>", "a new or empty folder")
    .action(async (dir: string) => {
      const { writeGuestFolder } = await import("../../bundles/index.js");
      await writeGuestFolder(dir);
    });

  withStoreOptions(program.command("serve"))
    .description("run the node")
    .option("--data-dir <dir>", "where the node keeps everything", "/var/lib/barista")
    .option(
      "--listen <address>",
      `PATH or HOST:PORT; may be repeated (default: ${DEFAULT_SOCKET})`,
      each(checkedAddress),
    )
    .option(
      "--tls-cert <file>",
      "the PEM certificate for TCP beyond loopback, and for https:// addresses",
    )
    .option("--tls-key <file>", "the PEM key of that certificate")
    .option(
      "--gateway <address>",
      "a HOST:PORT that serves instances' published ports, and the E2B API",
      checkedAddress,
    )
    .option(
      "--gateway-domain <domain>",
      "the domain in the gateway's host names, PORT-INSTANCE.DOMAIN (default: localhost)",
    )
    .option(
      "--console <address>",
      'a HOST:PORT for the web console (default: loopback, once "barista console" asks)',
      checkedAddress,
    )
    .option(
      "--console-url <url>",
      "the URL under which browsers reach the console, if that is not its address",
    )
    .option("--allow-anonymous", "require no token from callers on loopback", false)
    .option(
      "--runtime <name>",
      "offer only this runtime: runsc, microvm, hypeman or fake; if repeated, the first is the default (default: all that work; fake only on request)",
      each(String),
    )
    .option(
      "--guest-bundle <dir>",
      'a folder that "barista bundle" wrote (default: made from this host)',
    )
    .option("--runsc <path>", "the runsc program (default: $BARISTA_RUNSC, or the installed one)")
    .option("--no-kvm", "emulate microVMs, without trying KVM")
    .option(
      "--hypervisor <name>",
      "for hypeman's VMs: firecracker, cloud-hypervisor, qemu, qemu-microvm or vz (default: the server's)",
    )
    .option("--subnet <cidr>", "the range from which instances get their addresses")
    .option("--dns <address>", "a name server for instances; may be repeated", each(String))
    .addOption(
      new Option(
        "--upstream-proxy <url>",
        "an HTTP proxy through which the egress proxy reaches the internet",
      ).env("BARISTA_UPSTREAM_PROXY"),
    )
    .option(
      "--secret-key-file <file>",
      "the key that secrets are stored under, made if it is missing (default: DATA_DIR/secret-key)",
    )
    .option(
      "--memory-mib <n>",
      "the memory available to instances (default: all of the host's)",
      wholeNumber(16),
    )
    .option(
      "--overcommit <ratio>",
      "how far the instances' memory limits together may exceed that memory, as a ratio",
      ratio,
      2,
    )
    .option(
      "--keep-automatic-snapshots <n>",
      "how many automatic snapshots, such as those of rollbacks, each instance keeps",
      wholeNumber(1),
      5,
    )
    .option(
      "--standby <duration>",
      "the standby of new instances that name none (default: none)",
      duration,
    )
    .option(
      "--compact-after <time>",
      "how long a snapshot goes unused before it moves into the page store, or none (default: 1h)",
      duration,
    )
    .option("--event-retention <time>", "how long events are kept (default: 7d)", duration)
    .option("--metrics <address>", "a HOST:PORT that serves /metrics to anyone", checkedAddress)
    .addOption(
      new Option("--log-level <level>", "the lowest level that is logged")
        .choices(["debug", "info", "warn", "error", "silent"])
        .env("BARISTA_LOG_LEVEL")
        .default("info"),
    )
    .action(async (flags) => {
      requireRoot("serve");
      const { serve } = await import("../../node/serve.js");
      const { listen = [DEFAULT_SOCKET], dns = [], eventRetention = WEEK_SECONDS } = flags;
      const eventRetentionMs = Math.max(1, eventRetention) * 1000;
      // A longer delay would overflow a timer.
      const compactAfterMs = Math.min(flags.compactAfter ?? HOUR_SECONDS, 3 * WEEK_SECONDS) * 1000;
      // Open streams and unfinished operations would keep the process alive, after a failure too.
      await serve({
        ...flags,
        ...storeOptions(flags),
        listen,
        dns,
        eventRetentionMs,
        compactAfterMs,
      }).finally(() => setImmediate(() => process.exit()));
    });
}

function checkedAddress(text: string): string {
  try {
    parseAddress(text);
    return text;
  } catch (caught) {
    throw new UsageError(messageOf(caught));
  }
}

function requireRoot(verb: string): void {
  if (process.geteuid?.() === 0) return;
  throw new Error(`Sandboxes need root. Run "sudo barista ${verb}".`);
}

/** Lets `work` clean up after Ctrl-C, and then exits as the signal would have. */
async function untilInterrupted(work: (signal: AbortSignal) => Promise<void>): Promise<void> {
  const interrupted = new AbortController();
  for (const name of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
    process.on(name, () => {
      process.stderr.write("Interrupted. Cleaning up...\n");
      process.exitCode = exitCodeFor(name);
      interrupted.abort();
    });
  }
  await work(interrupted.signal).catch((caught) => {
    if (caught !== interrupted.signal.reason) throw caught;
  });
}
