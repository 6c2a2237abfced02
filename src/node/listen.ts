import { once } from "node:events";
import { lstat, mkdir, rm } from "node:fs/promises";
import { type AddressInfo, connect, createServer, type Server, type Socket } from "node:net";
import { dirname } from "node:path";
import { type Address, formatAddress } from "../core/address.js";
import { invalid, messageOf } from "../core/errors.js";
import { KEEP_ALIVE_MS } from "../core/http2.js";
import { unlessMissing } from "../host/files.js";

export interface Listener {
  server: Server;
  /** With the port that was chosen, if 0 was asked for. */
  address: string;
}

export async function listen(
  address: Address,
  accept: (socket: Socket) => void,
  /** The option that gave the address. */
  option = "--listen",
): Promise<Listener> {
  const server = createServer(
    { noDelay: true, keepAlive: true, keepAliveInitialDelay: KEEP_ALIVE_MS },
    accept,
  );
  if ("path" in address) {
    await mkdir(dirname(address.path), { recursive: true, mode: 0o755 });
    await removeStaleSocket(address.path);
  }
  // The socket is made within this call, and so is never open to others, even for a moment.
  const umask = process.umask(0o177);
  server.listen(address);
  process.umask(umask);
  await once(server, "listening").catch((error) => {
    throw invalid(
      `Cannot listen on ${formatAddress(address)} (${messageOf(error)}). Give another address with ${option}.`,
    );
  });
  const bound =
    "path" in address ? address : { ...address, port: (server.address() as AddressInfo).port };
  return { server, address: formatAddress(bound) };
}

/** A node that was killed leaves its socket behind. One that something answers on is left alone. */
async function removeStaleSocket(path: string): Promise<void> {
  if (!(await unlessMissing(lstat(path)))?.isSocket()) return;
  const probe = connect(path);
  await once(probe, "connect").catch(() => rm(path));
  probe.destroy();
}
