// Descriptors for another process to have, which Node.js has no calls to make or to send.
import { closeSync, openSync } from "node:fs";
import { libc } from "./libc.js";

const TUNSETIFF = 0x400454ca;
/** IFF_TAP, IFF_NO_PI, IFF_VNET_HDR for large segments, and IFF_TUN_EXCL to refuse a name in use. */
const TAP_FLAGS = 0x0002 | 0x1000 | 0x4000 | 0x8000;
const SIOCSIFHWADDR = 0x8924;
const ARPHRD_ETHER = 1;
const LINK_NAME_BYTES = 16;
const IFREQ_BYTES = 40;

const AF_UNIX = 1;
const SOCK_STREAM_CLOEXEC = 0x80001;
const SOCK_NONBLOCK = 0x800;
const BACKLOG = 8;
const [SOL_SOCKET, SCM_RIGHTS, MSG_NOSIGNAL] = [1, 1, 0x4000];
const CMSGHDR_BYTES = 16;

/**
 * Makes a tap device. It lasts for as long as some process has the descriptor, and that process need
 * not be in the device's network namespace.
 *
 * A tap cannot be made with an address, so it gets one in the very next call. udev replaces one that
 * has not been set by the time it looks.
 */
export function openTap(name: string, mac: string): number {
  const { ioctl } = libc();
  const request = Buffer.alloc(IFREQ_BYTES);
  request.write(name);
  request.writeUInt16LE(TAP_FLAGS, LINK_NAME_BYTES);
  const address = Buffer.alloc(IFREQ_BYTES);
  address.writeUInt16LE(ARPHRD_ETHER, LINK_NAME_BYTES);
  address.write(mac.replaceAll(":", ""), LINK_NAME_BYTES + 2, "hex");
  return setUp(openSync("/dev/net/tun", "r+"), (fd) => {
    ioctl(fd, TUNSETIFF, request);
    ioctl(fd, SIOCSIFHWADDR, address);
  });
}

/** Makes a unix socket that listens, so that clients can connect before its server starts. */
export function listenAt(path: string): number {
  const { socket, bind, listen } = libc();
  const address = unixAddress(path);
  return setUp(socket(AF_UNIX, SOCK_STREAM_CLOEXEC, 0), (fd) => {
    bind(fd, address, address.length);
    listen(fd, BACKLOG);
  });
}

/** Connects to a unix socket, and sends a short message with copies of the descriptors. It never waits. */
export function connectAndSend(path: string, data: Buffer, descriptors: number[]): number {
  const { socket, connect, sendmsg } = libc();
  const address = unixAddress(path);
  const controlBytes = descriptors.length && CMSGHDR_BYTES + 4 * descriptors.length;
  const control = Int32Array.of(controlBytes, 0, SOL_SOCKET, SCM_RIGHTS, ...descriptors);
  const parts = { data, bytes: data.length };
  const message = {
    name: null,
    nameBytes: 0,
    parts,
    partCount: 1,
    control,
    controlBytes,
    flags: 0,
  };
  return setUp(socket(AF_UNIX, SOCK_STREAM_CLOEXEC | SOCK_NONBLOCK, 0), (fd) => {
    connect(fd, address, address.length);
    if (sendmsg(fd, message, MSG_NOSIGNAL) < data.length)
      throw new Error("The message is too long.");
  });
}

/** Makes two sockets that are connected to each other. */
export function socketPair(): [number, number] {
  const ends = new Int32Array(2);
  libc().socketpair(AF_UNIX, SOCK_STREAM_CLOEXEC, 0, ends);
  return [ends[0] ?? 0, ends[1] ?? 0];
}

function unixAddress(path: string): Buffer {
  return Buffer.concat([Buffer.of(AF_UNIX, 0), Buffer.from(`${path}\0`)]);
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
