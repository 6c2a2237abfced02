import { GUEST_INIT } from "./disk.js";

const CAPABILITIES = `AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND CHOWN DAC_OVERRIDE
  DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE
  MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_ADMIN
  SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME
  SYS_TTY_CONFIG SYSLOG WAKE_ALARM`
  .split(/\s+/)
  .map((name) => `CAP_${name}`);

const DEFAULT_ENV = {
  PATH: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
  HOME: "/root",
};

export interface Guest {
  argv: string[];
  env: Record<string, string>;
  workdir: string;
  volumes: { source: string; destination: string; readonly: boolean }[];
}

/** The OCI runtime configuration of a VM. */
export function guestConfig({ argv, env, workdir, volumes }: Guest): object {
  return {
    ociVersion: "1.0.2",
    root: { path: "rootfs" },
    process: {
      args: [GUEST_INIT, "--", ...argv],
      env: Object.entries({ ...DEFAULT_ENV, ...env }).map(([name, value]) => `${name}=${value}`),
      cwd: workdir || "/",
      // hypeman pays no heed to the image's user.
      user: { uid: 0, gid: 0 },
      capabilities: { bounding: CAPABILITIES, effective: CAPABILITIES, permitted: CAPABILITIES },
    },
    mounts: [
      { destination: "/proc", type: "proc", source: "proc" },
      { destination: "/dev/shm", type: "tmpfs", source: "shm", options: ["mode=1777"] },
      ...volumes.map(({ source, destination, readonly }) => ({
        destination,
        type: "bind",
        source,
        options: ["bind", readonly ? "ro" : "rw"],
      })),
    ],
    linux: {
      namespaces: [
        ...["pid", "mount", "ipc", "uts"].map((type) => ({ type })),
        { type: "network", path: "/proc/self/ns/net" },
      ],
    },
  };
}
