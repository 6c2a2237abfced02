import { mkdirSync } from "node:fs";
import { libc } from "./libc.js";

const MS_NOSUID_NODEV = 6;
const MS_BIND = 4096;
const MNT_DETACH = 2;

/** Mounts a file system that has no device, on a folder that is made if it is missing. */
export function mount(type: "tmpfs" | "overlay" | "proc", path: string, options = ""): void {
  mkdirSync(path, { recursive: true });
  libc.mount(type, path, type, MS_NOSUID_NODEV, options);
}

export function bind(source: string, path: string): void {
  libc.mount(source, path, "", MS_BIND, "");
}

export function unmount(path: string): void {
  libc.unmount(path, MNT_DETACH);
}
