// gVisor restores memory only under the flags and the configuration that booted it. So both follow from
// the bundle's traits, and a change to either needs a new version, beside the earlier ones:
//
// 1. /tmp, /run and /dev/shm are memory folders that runsc mounts.
// 2. The agent mounts /tmp and /run, and reads the cgroup's memory figures. On a current gVisor, /tmp
//    keeps its content on the disk, and setuid programs and raw sockets work.
// 3. One more mount offers the agent the instance's volumes and host folders.

import {
  GUEST_BOOT_DIR,
  GUEST_BUNDLE_DIR,
  LARGE_TMPFS,
  MEMORY_STAT_FILE,
  OFFERED_MOUNTS,
  SCRATCH_FOLDERS,
} from "../../core/guest-layout.js";
import type { Resources } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { processLimit } from "../limits.js";
import type { RunDir } from "../local/run-dir.js";
import { CURRENT_RUNSC_RELEASE, KEEP_CONNECTIONS_FLAG } from "./binary.js";
import type { Traits } from "./bundle.js";

/** Each sandbox has a state folder to itself, so one name serves them all, and every restore. */
export const CONTAINER_ID = "instance";

/** What Docker grants by default, but for raw sockets. They apply to gVisor's kernel, not the host's. */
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

/** The agent mounts /tmp and /run. runsc adds a /tmp unless one is listed, and skips an unknown type. */
const NO_TMP_MOUNT = { destination: "/tmp", type: "unmounted", source: "" };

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

/** The further flags with which a sandbox is started. */
export function startFlags(traits: Traits): string[] {
  return [
    ...(traits.keepsConnections ? [KEEP_CONNECTIONS_FLAG] : []),
    // For `sudo` and `ping`. What they gain is a privilege in gVisor's kernel, and none on the host.
    ...(usesCurrentFeatures(traits) ? ["--allow-suid", "--net-raw"] : []),
  ];
}

/** The flags of `runsc restore`. */
export function restoreFlags({ backgroundRestore }: Traits): string[] {
  return backgroundRestore ? ["-background"] : [];
}

export const offersMounts = ({ config = 1 }: { config?: number }) => config >= 3;

/** In the run folder. It is shared, so gVisor sees what the host changes below it. */
export const MOUNTS_FOLDER = "mounts";

function usesCurrentFeatures({ config, release }: Traits): boolean {
  return config !== undefined && release >= CURRENT_RUNSC_RELEASE;
}

interface ContainerOptions {
  hostname: string;
  argv: string[];
  env: Record<string, string>;
  resources: Resources;
  traits: Traits;
}

/** The OCI runtime configuration. */
export function containerConfig(dir: RunDir, options: ContainerOptions): object {
  const { hostname, argv, env, resources, traits } = options;
  const isVersion1 = traits.config === undefined;
  const isCurrent = usesCurrentFeatures(traits);
  const processes = processLimit(resources);
  const capabilities = [...CAPABILITIES, ...(isCurrent ? ["CAP_NET_RAW"] : [])];
  const memoryFolder = (destination: string, mode: string) => ({
    destination,
    type: "tmpfs",
    source: "tmpfs",
    options: ["nosuid", "nodev", `mode=${mode}`, `size=${resources.memMib << 20n}`],
  });
  const readOnly = (destination: string, source: string) => ({
    destination,
    type: "bind",
    source: dir.file(source),
    options: ["bind", "ro"],
  });
  const offered = {
    destination: OFFERED_MOUNTS,
    type: "bind",
    source: dir.file(MOUNTS_FOLDER),
    options: ["rbind", "nosuid", "nodev"],
  };
  const scratchMounts = isVersion1
    ? Object.entries(SCRATCH_FOLDERS).map(([path, mode]) => memoryFolder(path, mode))
    : [memoryFolder("/dev/shm", SCRATCH_FOLDERS["/dev/shm"]), NO_TMP_MOUNT];
  const largeTmpfs = isCurrent ? largeTmpfsConfig(dir, resources.diskMib) : undefined;
  return {
    ociVersion: "1.0.2",
    hostname,
    root: { path: dir.file("rootfs") },
    process: {
      args: argv,
      env: Object.entries(env).map(([name, value]) => `${name}=${value}`),
      cwd: "/",
      user: { uid: 0, gid: 0 },
      capabilities: { bounding: capabilities, effective: capabilities, permitted: capabilities },
      rlimits: [
        { type: "RLIMIT_NOFILE", hard: 1_048_576, soft: 65_536 },
        // Unlike Linux, gVisor holds root to this too, as long as it lacks SYS_ADMIN and SYS_RESOURCE.
        { type: "RLIMIT_NPROC", hard: processes + SPARE_PROCESSES, soft: processes },
      ],
    },
    mounts: [
      { destination: "/proc", type: "proc", source: "proc" },
      ...scratchMounts,
      readOnly(GUEST_BUNDLE_DIR, "bundle/guest"),
      readOnly(GUEST_BOOT_DIR, "boot"),
      ...(isVersion1 ? [] : [readOnly(`${GUEST_BOOT_DIR}/${MEMORY_STAT_FILE}`, MEMORY_STAT_FILE)]),
      ...(largeTmpfs ? [largeTmpfs.mount] : []),
      ...(offersMounts(traits) ? [offered] : []),
    ],
    annotations: largeTmpfs?.annotations,
    linux: {
      namespaces: [
        ...["pid", "mount", "ipc", "uts"].map((type) => ({ type })),
        // runsc opens this path, and so finds the launcher's namespace.
        { type: "network", path: "/proc/self/ns/net" },
      ],
    },
  };
}

/** The file that runsc makes for the large tmpfs, at the top of the disk and so out of the guest's sight. */
export const TMPFS_FILE = `.gvisor.filestore.${CONTAINER_ID}`;

/** The annotations have runsc make a tmpfs in place of the bind mount, with a file in its source. */
function largeTmpfsConfig(dir: RunDir, mib: bigint) {
  const source = dir.file("disk");
  const options = ["nosuid", "nodev", `size=${mib << 20n}`];
  const hint = { source, type: "tmpfs", share: "container", options: options.join() };
  return {
    mount: { destination: LARGE_TMPFS, type: "bind", source, options },
    annotations: Object.fromEntries(
      Object.entries(hint).map(([key, value]) => [`dev.gvisor.spec.mount.tmp.${key}`, value]),
    ),
  };
}
