import { lstatSync, mkdirSync, unlinkSync, writeFileSync } from "node:fs";
import { dirname, resolve } from "node:path";
import { messageOf } from "../core/errors.js";
import type { Bootstrap } from "../gen/barista/guest/v1alpha1/guest_pb.js";

/**
 * Writes the instance's files and makes its working directory, owned by root as in Docker. A failure
 * is only logged: an instance whose disk is full must still boot, so that it can be cleaned up.
 */
export function prepareRoot({ files, workdir }: Bootstrap): void {
  for (const [path, content] of Object.entries(files)) {
    attempt(path, () => {
      mkdirSync(dirname(path), { recursive: true });
      // Images often link /etc/resolv.conf to a file of a service that does not run here.
      if (lstatSync(path, { throwIfNoEntry: false })?.isFile() === false) unlinkSync(path);
      writeFileSync(path, content);
    });
  }
  attempt(workdir, () => mkdirSync(resolve("/", workdir), { recursive: true }));
}

function attempt(path: string, work: () => void): void {
  try {
    work();
  } catch (error) {
    console.error(`Cannot create ${path}: ${messageOf(error)}`);
  }
}
