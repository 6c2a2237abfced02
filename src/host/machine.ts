import { machine } from "node:os";

/** The processor architecture as the contracts name it: `x86_64` or `aarch64`. */
export const ARCH = machine().replace("arm64", "aarch64");

/** As images name it. */
export const OCI_ARCH = ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");

/** Holds what the nodes of this host keep only until it reboots. */
export const RUN_ROOT = "/run/barista";
