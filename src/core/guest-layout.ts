/** Where a sandbox sees the guest half of its bundle, read-only. */
export const GUEST_BUNDLE_DIR = "/.barista";

/** Where a sandbox sees the folder that holds its Bootstrap message, read-only. */
export const GUEST_BOOT_DIR = "/.barista-boot";
export const BOOTSTRAP_FILE = "bootstrap";
/** Beside it under gVisor: the host's own account of the sandbox's memory. */
export const MEMORY_STAT_FILE = "memory.stat";

/** Where the agent keeps its own files on the instance's disk. */
export const GUEST_STATE_DIR = "/.barista-state";

/** For mounts that only the agent uses. /dev is never on the disk, which may be full. */
export const PRIVATE_MOUNTS = "/dev/.barista";

/** Where a current gVisor gives the agent a tmpfs for /tmp that keeps its files' content on the disk. */
export const LARGE_TMPFS = `${PRIVATE_MOUNTS}/large`;

/** Where a runtime offers the agent an instance's volumes and host folders, as 0, 1 and so on. */
export const OFFERED_MOUNTS = `${PRIVATE_MOUNTS}/mounts`;

/** Where the node's authority is kept in an instance. From these a distribution builds its bundle anew. */
export const AUTHORITY_FILE = "/usr/local/share/ca-certificates/barista.crt";
export const RED_HAT_AUTHORITY_FILE = "/etc/pki/ca-trust/source/anchors/barista.crt";

/** The folders whose files a pause keeps and a stop does not, with their usual modes. */
export const SCRATCH_FOLDERS = { "/tmp": "1777", "/run": "755", "/dev/shm": "1777" };

/** Where a workload asks about its own instance. */
export const WORKLOAD_SOCKET = "/run/barista/workload.sock";

export const GUEST_PORT = 7071;
export const TOKEN_HEADER = "barista-instance-token";

/** The name under which an instance reaches the host ports that it was allowed. */
export const HOST_NAME = "host.barista.internal";

/** When a stand-in for a file of a mount was changed, which tells it from one that has been made or written since. */
export const STAND_IN_SECONDS = 1;
