// The node and the key that `barista login` has saved for this user.
import { mkdir, readFile, rm, writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import { hasErrno, messageOf } from "../core/errors.js";

const FORMAT = 1;

export interface Login {
  node: string;
  token: string;
  caFile?: string;
}

export function loginPath(): string {
  return join(process.env.XDG_CONFIG_HOME || join(homedir(), ".config"), "barista", "login.json");
}

export async function readLogin(): Promise<Login | undefined> {
  try {
    const { format, node, token, caFile } = JSON.parse(await readFile(loginPath(), "utf8"));
    if (format === FORMAT && node && token) return { node, token, caFile };
    throw new Error("it is not in a format that this version knows");
  } catch (caught) {
    // Under setpriv or su, the home folder may still be another user's.
    if (hasErrno(caught, "ENOENT", "ENOTDIR", "EACCES")) return undefined;
    throw new Error(
      `The login in ${loginPath()} cannot be read (${messageOf(caught)}). Run "barista login" again.`,
    );
  }
}

export async function saveLogin(login: Login): Promise<void> {
  const path = loginPath();
  await mkdir(dirname(path), { recursive: true, mode: 0o700 });
  // A file that is there already would keep its mode.
  await forgetLogin();
  await writeFile(path, `${JSON.stringify({ format: FORMAT, ...login }, undefined, 2)}\n`, {
    mode: 0o600,
  });
}

export function forgetLogin(): Promise<void> {
  return rm(loginPath(), { force: true });
}
