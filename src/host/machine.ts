import { machine } from "node:os";

/** The processor architecture as the contracts name it: `x86_64` or `aarch64`. */
export const ARCH = machine().replace("arm64", "aarch64");
