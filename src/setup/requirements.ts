import { existsSync } from "node:fs";
import { ARCH } from "../host/machine.js";
import { findProgram } from "../host/programs.js";
import { QEMU } from "../runtimes/microvm/installation.js";

/** Something that a host must have. */
export interface Requirement {
  name: string;
  debianPackage: string;
  /** Its path on this host, if it is installed. */
  find(): string | undefined;
}

const CERTIFICATE_BUNDLES = [
  "/etc/ssl/certs/ca-certificates.crt",
  "/etc/pki/tls/certs/ca-bundle.crt",
  "/etc/ssl/ca-bundle.pem",
];

const LIBRARY_DIRS = [
  `/usr/lib/${ARCH}-linux-gnu`,
  `/lib/${ARCH}-linux-gnu`,
  "/usr/lib64",
  "/usr/lib",
];

export function program(name: string, debianPackage = name): Requirement {
  return { name, debianPackage, find: () => findProgram(name) };
}

/** Everything but runsc, which has an installer of its own. */
export const REQUIREMENTS: Requirement[] = [
  program("skopeo"),
  program("umoci"),
  program("nft", "nftables"),
  program("conntrack"),
  program("ip", "iproute2"),
  program("tini-static", "tini"),
  program("mkfs.ext4", "e2fsprogs"),
  ...["flock", "nsenter", "setpriv", "taskset", "unshare"].map((name) =>
    program(name, "util-linux"),
  ),
  ...["losetup", "mount"].map((name) => program(name, "mount")),
  {
    name: "libzstd",
    debianPackage: "libzstd1",
    find: () => LIBRARY_DIRS.map((dir) => `${dir}/libzstd.so.1`).find((path) => existsSync(path)),
  },
  {
    name: "CA certificates",
    debianPackage: "ca-certificates",
    find: () => CERTIFICATE_BUNDLES.find((path) => existsSync(path)),
  },
];

/** What the microvm runtime needs besides, and its guest kernel's installer. */
export const MICROVM_REQUIREMENTS: Requirement[] = [
  program(QEMU, "qemu-system-x86"),
  program("mkfs.erofs", "erofs-utils"),
  program("xz", "xz-utils"),
];
