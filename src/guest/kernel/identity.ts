import { appendFileSync, writeFileSync } from "node:fs";
import { messageOf } from "../../core/errors.js";
import type { Bootstrap, Identity } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { trustAuthority } from "../files/trust.js";
import { libc } from "./libc.js";

const PR_CAPBSET_DROP = 24;
const CAP_SYS_ADMIN = 21;

/** On a shared kernel, the agent has this capability only for `takeIdentity`. */
export function dropAdminForChildren(): void {
  if (process.getuid?.() === 0) libc.prctl(PR_CAPBSET_DROP, CAP_SYS_ADMIN, 0, 0, 0);
}

/** Gives a fork its own token, environment and host name. It returns what failed, or "". */
export function takeIdentity(instance: Bootstrap, identity: Identity) {
  const { token, env, hostname, address, authority } = identity;
  if (instance.token === token) return "";
  Object.assign(instance, { token, env });
  trustAuthority(instance, authority);
  try {
    libc.sethostname(hostname, hostname.length);
    writeFileSync("/etc/hostname", `${hostname}\n`);
    // The parent's name stays, for the programs that have read it already.
    appendFileSync("/etc/hosts", `\n${address} ${hostname}\n`);
    return "";
  } catch (error) {
    return `the host name may still be the parent's (${messageOf(error)})`;
  }
}
