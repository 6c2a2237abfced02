// Descriptors for a child to inherit, which Node.js has no calls to make.
import { closeSync, openSync } from "node:fs";
import { getSystemErrorName } from "node:util";

const TUNSETIFF = 0x400454ca;
/** IFF_TAP, IFF_NO_PI, IFF_VNET_HDR for large segments, and IFF_TUN_EXCL to refuse a name in use. */
const TAP_FLAGS = 0x0002 | 0x1000 | 0x4000 | 0x8000;
const LINK_NAME_BYTES = 16;
const IFREQ_BYTES = 40;

const AF_UNIX = 1;
const SOCK_STREAM_CLOEXEC = 0x80001;
const BACKLOG = 8;

/**
 * Makes a tap device. It lasts for as long as some process has the descriptor, and that process need
 * not be in the device's network namespace.
 */
export async function openTap(name: string): Promise<number> {
  const { ioctl } = await libc();
  const request = Buffer.alloc(IFREQ_BYTES);
  request.write(name);
  request.writeUInt16LE(TAP_FLAGS, LINK_NAME_BYTES);
  return setUp(openSync("/dev/net/tun", "r+"), (fd) => ioctl(fd, TUNSETIFF, request));
}

/** Makes a unix socket that listens, so that clients can wait in line before its server starts. */
export async function listenAt(path: string): Promise<number> {
  const { socket, bind, listen } = await libc();
  const address = Buffer.concat([Buffer.of(AF_UNIX, 0), Buffer.from(`${path}\0`)]);
  return setUp(socket(AF_UNIX, SOCK_STREAM_CLOEXEC, 0), (fd) => {
    bind(fd, address, address.length);
    listen(fd, BACKLOG);
  });
}

function setUp(fd: number, work: (fd: number) => void): number {
  try {
    work(fd);
    return fd;
  } catch (error) {
    closeSync(fd);
    throw error;
  }
}

let loading: ReturnType<typeof load> | undefined;

/** The addon is loaded late, since most nodes never need it. */
function libc() {
  loading ??= load();
  return loading;
}

async function load() {
  const { default: koffi } = await import("koffi");
  const library = koffi.load("libc.so.6");
  const call = (name: string, ...types: string[]) => {
    const native = library.func(name, "int", types);
    return (...args: (number | Buffer)[]): number => {
      const result = native(...args);
      if (result < 0) throw new Error(`${name} failed with ${getSystemErrorName(-koffi.errno())}.`);
      return result;
    };
  };
  return {
    ioctl: call("ioctl", "int", "unsigned long", "void *"),
    socket: call("socket", "int", "int", "int"),
    bind: call("bind", "int", "void *", "unsigned int"),
    listen: call("listen", "int", "int"),
  };
}
