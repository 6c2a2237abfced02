import { readFileSync } from "node:fs";
import { pipeline } from "node:stream/promises";
import type { ServerChannel, Session } from "ssh2";
import { messageOf } from "../core/errors.js";
import { COMMAND_FILE, type GuestCommand, nodeCommand } from "../core/guest-command.js";
import { GUEST_BUNDLE_DIR } from "../core/guest-layout.js";
import type { CommandHandle, InstanceHandle, Signal, TerminalSize } from "../sdk/index.js";

/** What OpenSSH's client ends with when it could not run the command. */
const FAILED = 255;
/** It covers the time from a wake until the command holds the instance itself. */
const WAKE_LEASE = { seconds: 5, lease: "ssh", wake: true };

/** Finds the user's shell and home. A login shell would replace the image's PATH. */
const AS_SSHD = `
me=$(id -un 2>/dev/null)
[ ! -r /etc/passwd ] || while IFS=: read -r name _ _ _ _ _ shell; do
  if [ "$name" = "$me" ]; then USER=$name LOGNAME=$name SHELL=$shell; break; fi
done </etc/passwd
case $SHELL in "" | */nologin | */false) SHELL=/bin/sh ;; esac
[ -x "$SHELL" ] || SHELL=/bin/sh
export SHELL USER LOGNAME
cd 2>/dev/null
exec "$SHELL" "$@"`;

interface Launch {
  argv: string[];
  env?: Record<string, string>;
}

const inShell = (...args: string[]): Launch => ({
  argv: ["/bin/sh", "-c", AS_SSHD, "sh", ...args],
});

export interface Login {
  instance: InstanceHandle;
  /** Unset for the workload's. */
  user?: string;
  clientLeft: AbortSignal;
}

/** Runs the one command of a session. It resolves once that is over, and never rejects. */
export async function serveSession(session: Session, login: Login): Promise<void> {
  const env: Record<string, string> = {};
  let terminal: TerminalSize | undefined;
  let command: CommandHandle | undefined;
  let running = Promise.resolve();
  const closed = new AbortController();
  const signal = AbortSignal.any([closed.signal, login.clientLeft]);

  async function run(channel: ServerChannel, plan: () => Promise<Launch> | Launch): Promise<void> {
    const { instance, user } = login;
    const { seconds, ...lease } = WAKE_LEASE;
    try {
      await instance.keepAwakeFor(seconds, lease);
      const launch = await plan();
      command = await instance.spawn(launch.argv, {
        env: { ...env, ...launch.env },
        user,
        terminal,
      });
      channel.pipe(command.stdin.on("error", () => {}));
      const output = Promise.all([
        pipeline(command.stdout, channel, { end: false }),
        pipeline(command.stderr, channel.stderr, { end: false }),
      ]);
      const finished = Promise.all([command.wait(), output]);
      finished.catch(() => {});
      const outcome = await Promise.race([finished, aborted(signal)]);
      if (outcome) return await end(channel, outcome[0].code);
      // As with sshd, only a terminal is hung up on, and `nohup` outlives that.
      if (terminal) await command.kill("SIGHUP");
      command.stdin.end();
      await command.detach();
    } catch (error) {
      channel.stderr.write(`${messageOf(error)}\r\n`);
      await end(channel, FAILED);
    }
  }
  const start = (channel: ServerChannel, plan: Parameters<typeof run>[1]) => {
    running = run(channel, plan).catch(() => {});
  };

  session.on("pty", (accept, _, info) => {
    terminal = { rows: info.rows, cols: info.cols };
    if ("term" in info && info.term) env.TERM = String(info.term);
    accept?.();
  });
  session.on("window-change", (accept, _, { rows, cols }) => {
    command?.resize({ rows, cols });
    accept?.();
  });
  session.on("env", (accept, _, { key, val }) => {
    env[key] = val;
    accept?.();
  });
  session.on("signal", (accept, _, { name }) => {
    command?.kill(`SIG${name}` as Signal).catch(() => {});
    accept?.();
  });
  session.on("shell", (accept) => start(accept(), () => inShell()));
  session.on("exec", (accept, _, info) => start(accept(), () => inShell("-c", info.command)));
  session.on("subsystem", (accept, reject, { name }) =>
    name === "sftp" ? start(accept(), () => sftpServer(login.instance)) : reject(),
  );
  session.once("close", () => closed.abort());
  await aborted(signal);
  await running;
}

function aborted(signal: AbortSignal): Promise<undefined> {
  return new Promise((resolve) => {
    if (signal.aborted) resolve(undefined);
    signal.addEventListener("abort", () => resolve(undefined));
  });
}

/** What is queued on either stream must go out before the channel closes. */
async function end(channel: ServerChannel, code: number): Promise<void> {
  await Promise.all(
    [channel, channel.stderr].map((it) => new Promise((done) => it.write("", done))),
  );
  channel.exit(code);
  channel.end();
}

/** The agent's own Node.js runs the server. It goes along as text, since an older agent's files lack it. */
async function sftpServer(instance: InstanceHandle): Promise<Launch> {
  const script = readFileSync(new URL("../bundled/sftp-server.cjs", import.meta.url), "utf8");
  const command: GuestCommand = JSON.parse(
    `${await instance.files.readFile(`${GUEST_BUNDLE_DIR}/${COMMAND_FILE}`)}`,
  );
  // The image's own settings for Node.js and for its loader are not meant for this one.
  const env = { ...command.env, NODE_OPTIONS: "", LD_PRELOAD: "", LD_AUDIT: "" };
  return { argv: [...nodeCommand(command), "--eval", script], env };
}
