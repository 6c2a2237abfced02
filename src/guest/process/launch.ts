import { resolve } from "node:path";
import { WORKLOAD_SOCKET } from "../../core/guest-layout.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { trustVariables } from "../files/trust.js";
import { lookUpUser, type User } from "../kernel/users.js";

const DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/** A command as it was asked for. What it leaves out comes from the instance. */
export interface Invocation {
  cmd: string[];
  env?: Record<string, string>;
  workdir?: string;
  user?: string;
  pty?: boolean;
}

/** A command with nothing left to look up. */
export interface Launch {
  argv: string[];
  env: Record<string, string>;
  workdir: string;
  user: User;
}

/** The agent's own environment has no part in the result, so none of it can leak. */
export function planLaunch(instance: Bootstrap, command: Invocation): Launch {
  const user = lookUpUser(command.user || instance.user);
  const terminal: Record<string, string> = command.pty ? { TERM: "xterm" } : {};
  const defaults = {
    PATH: DEFAULT_PATH,
    HOME: user.home,
    BARISTA_WORKLOAD_SOCKET: WORKLOAD_SOCKET,
    ...trustVariables(),
  };
  const env = { ...defaults, ...terminal, ...instance.env, ...command.env };
  const workdir = resolve("/", instance.workdir, command.workdir ?? "");
  if ([...command.cmd, ...Object.entries(env).flat(), workdir].some((it) => it.includes("\0"))) {
    throw new Error("its arguments, environment or working directory hold a NUL byte. Remove it");
  }
  return { argv: command.cmd, env, workdir, user };
}
