// Netlink is how `ip` and `nft` talk to the kernel. A request takes far less time than their start.
import { close, closeSync, openSync, readSync, write } from "node:fs";
import { getSystemErrorName, promisify } from "node:util";
import { libc } from "./libc.js";

const AF_NETLINK = 16;
/** SOCK_RAW, SOCK_NONBLOCK and SOCK_CLOEXEC. */
const SOCKET_TYPE = 3 | 0x800 | 0x80000;
const PROTOCOLS = { route: 0, netfilter: 12 };
const CLONE_NEWNET = 0x4000_0000;
const SIOCGIFINDEX = 0x8933;
const IFREQ = { bytes: 40, indexAt: 16 };

const HEADER_BYTES = 16;
/** NLM_F_REQUEST and NLM_F_ACK. */
const ASK_FOR_OUTCOME = 1 | 4;
const NLMSG_ERROR = 2;
const MAX_REPLY_BYTES = 8192;

export interface Request {
  /** Completes "Could not …". */
  purpose: string;
  type: number;
  flags?: number;
  body: Buffer[];
  /** The name of an errno which says that there was nothing to do. */
  harmless?: string;
}

/** A netlink socket, which acts on the network namespace in which it was opened. */
export class Netlink {
  private constructor(private readonly fd: number) {}

  /** Opens one for the work, in the namespace with this descriptor or else in the node's. */
  static async with<T>(
    protocol: keyof typeof PROTOCOLS,
    namespaceFd: number | undefined,
    work: (netlink: Netlink) => Promise<T>,
  ): Promise<T> {
    const open = () => libc().socket(AF_NETLINK, SOCKET_TYPE, PROTOCOLS[protocol]);
    const fd = namespaceFd === undefined ? open() : inNamespace(namespaceFd, open);
    // Closing can wait for one of the kernel's locks.
    return work(new Netlink(fd)).finally(() => close(fd, () => {}));
  }

  /** Has the kernel carry the requests out in order. It throws the first failure, with its errno. */
  async ask(...requests: Request[]): Promise<void> {
    // The kernel does all of the work during this write, and its replies are there afterwards.
    await promisify(write)(this.fd, Buffer.concat(requests.map(encode)));
    const errnos = requests.map(() => this.#nextOutcome());
    for (const [index, errno] of errnos.entries()) {
      if (errno === 0) continue;
      const code = getSystemErrorName(errno);
      if (code === requests[index]?.harmless) continue;
      throw Object.assign(new Error(`Could not ${requests[index]?.purpose}: ${code}`), { code });
    }
  }

  /** The number by which requests refer to a link. */
  indexOf(link: string): number {
    const request = Buffer.alloc(IFREQ.bytes);
    request.write(link);
    libc().ioctl(this.fd, SIOCGIFINDEX, request);
    return request.readInt32LE(IFREQ.indexAt);
  }

  #nextOutcome(): number {
    const reply = Buffer.allocUnsafe(MAX_REPLY_BYTES);
    do readSync(this.fd, reply);
    while (reply.readUInt16LE(4) !== NLMSG_ERROR);
    return reply.readInt32LE(HEADER_BYTES);
  }
}

/** One of the typed values that follow a request's fixed fields. Its content may be further ones. */
export function attribute(type: number, ...content: Buffer[]): Buffer {
  const bytes = content.reduce((sum, { length }) => sum + length, 4);
  const padded = 4 * Math.ceil(bytes / 4);
  return Buffer.concat([uint16(bytes), uint16(type), ...content], padded);
}

export const uint16 = (value: number) => Buffer.from(Uint16Array.of(value).buffer);
export const uint32 = (value: number) => Buffer.from(Uint32Array.of(value).buffer);
export const text = (value: string) => Buffer.from(`${value}\0`);

function encode({ type, flags = 0, body }: Request): Buffer {
  const message = Buffer.concat([Buffer.alloc(HEADER_BYTES), ...body]);
  message.writeUInt32LE(message.length, 0);
  message.writeUInt16LE(type, 4);
  message.writeUInt16LE(flags | ASK_FOR_OUTCOME, 6);
  return message;
}

/** Only the calling thread enters the namespace, and it is back before anything else runs on it. */
function inNamespace<T>(namespaceFd: number, work: () => T): T {
  const { setns } = libc();
  const home = openSync("/proc/thread-self/ns/net", "r");
  try {
    setns(namespaceFd, CLONE_NEWNET);
    return work();
  } finally {
    setns(home, CLONE_NEWNET);
    closeSync(home);
  }
}
