import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { expect, onTestFinished, test, vi } from "vitest";
import { BootstrapSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { prepareRoot } from "./prepare-root.js";

vi.mock("./offered-mounts.js", () => ({ bindOfferedMounts() {} }));
vi.mock("./scratch-folders.js", () => ({}));

test.each([
  { isRescue: false, content: "the node's", names: ["hosts", "work"] },
  { isRescue: true, content: "the user's", names: ["hosts"] },
])("with isRescue $isRescue, a boot leaves $content file", ({ isRescue, content, names }) => {
  const root = mkdtempSync(join(tmpdir(), "barista-root-"));
  onTestFinished(() => rmSync(root, { recursive: true }));
  const hosts = join(root, "hosts");
  writeFileSync(hosts, "the user's");
  const files = { [hosts]: "the node's" };
  prepareRoot(create(BootstrapSchema, { isRescue, files, workdir: join(root, "work") }));
  expect([readFileSync(hosts, "utf8"), readdirSync(root).sort()]).toEqual([content, names]);
});
