import { createHash } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";

/** Debian with bash, git, Python, pip, Node.js, gcc, make, curl, strace, sudo and a user `app`. */
export function debianImage(): string {
  const recipe = readFileSync(new URL("../../scripts/debian-image", import.meta.url));
  const key = createHash("sha256").update(recipe).digest("hex").slice(0, 16);
  const layout = `/var/cache/barista-test/debian-${key}`;
  if (!existsSync(layout)) {
    throw new Error(`There is no Debian image in ${layout}. Run "sudo scripts/debian-image".`);
  }
  return `oci:${layout}:latest`;
}
