import { GUEST_BOOT_DIR, GUEST_BUNDLE_DIR, MEMORY_FOLDERS } from "../../core/guest-layout.js";
import type { RunDir } from "../local/run-dir.js";

/** Each sandbox has a state folder to itself, so one name serves them all, and every restore. */
export const CONTAINER_ID = "instance";

/** What Docker grants by default, less raw sockets. They apply to gVisor's kernel, not the host's. */
const CAPABILITIES = [
  "AUDIT_WRITE",
  "CHOWN",
  "DAC_OVERRIDE",
  "FOWNER",
  "FSETID",
  "KILL",
  "MKNOD",
  "NET_BIND_SERVICE",
  "SETFCAP",
  "SETGID",
  "SETPCAP",
  "SETUID",
  "SYS_CHROOT",
  // This one lets the agent name a fork's host. It passes it on to nothing that it starts.
  "SYS_ADMIN",
].map((name) => `CAP_${name}`);

/** A process may raise its limit by this much, to have room for clearing up after a fork bomb. */
const SPARE_PROCESSES = 32;

export function runscFlags(dir: RunDir): string[] {
  return [
    `--root=${dir.file("state")}`,
    // Writes go through to the instance's disk, and so stay out of its memory image.
    "--overlay2=none",
    // An open connection to the outside must not prevent a save.
    "--net-disconnect-ok",
    // The launcher is in the instance's cgroup already.
    "--ignore-cgroups",
  ];
}

export interface ContainerOptions {
  hostname: string;
  argv: string[];
  env: Record<string, string>;
  /** What gVisor itself refuses, with an error that the guest survives. */
  limits?: { processes: number; memMib: bigint };
}

/** The OCI runtime configuration. A restore must be given the same one as the boot. */
export function containerConfig(dir: RunDir, options: ContainerOptions): object {
  const { hostname, argv, env, limits } = options;
  const memoryFolder = (destination: string, mode: string) => ({
    destination,
    type: "tmpfs",
    source: "tmpfs",
    options: [
      "nosuid",
      "nodev",
      `mode=${mode}`,
      ...(limits ? [`size=${limits.memMib << 20n}`] : []),
    ],
  });
  const readOnly = (destination: string, source: string) => ({
    destination,
    type: "bind",
    source: dir.file(source),
    options: ["bind", "ro"],
  });
  return {
    ociVersion: "1.0.2",
    hostname,
    root: { path: dir.file("rootfs") },
    process: {
      args: argv,
      env: Object.entries(env).map(([name, value]) => `${name}=${value}`),
      cwd: "/",
      user: { uid: 0, gid: 0 },
      capabilities: { bounding: CAPABILITIES, effective: CAPABILITIES, permitted: CAPABILITIES },
      rlimits: [
        { type: "RLIMIT_NOFILE", hard: 1_048_576, soft: 65_536 },
        // Unlike Linux, gVisor holds root to this too, as long as it lacks SYS_ADMIN and SYS_RESOURCE.
        ...(limits
          ? [
              {
                type: "RLIMIT_NPROC",
                hard: limits.processes + SPARE_PROCESSES,
                soft: limits.processes,
              },
            ]
          : []),
      ],
    },
    mounts: [
      { destination: "/proc", type: "proc", source: "proc" },
      // Deleted files that are still open are common here, and every gVisor can save them in memory.
      ...Object.entries(MEMORY_FOLDERS).map(([path, mode]) => memoryFolder(path, mode)),
      readOnly(GUEST_BUNDLE_DIR, "bundle/guest"),
      readOnly(GUEST_BOOT_DIR, "boot"),
    ],
    linux: {
      namespaces: [
        ...["pid", "mount", "ipc", "uts"].map((type) => ({ type })),
        // runsc opens this path, and so finds the launcher's namespace.
        { type: "network", path: "/proc/self/ns/net" },
      ],
    },
  };
}
