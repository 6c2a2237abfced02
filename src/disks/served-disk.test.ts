import { mkdtempSync, rmSync, utimesSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { WAITING_FILE } from "./control-files.js";
import { ServedDisk } from "./served-disk.js";

test("a disk is stuck only once its writes have waited for seconds", () => {
  const runDir = mkdtempSync(join(tmpdir(), "barista-served-"));
  onTestFinished(() => rmSync(runDir, { recursive: true }));
  const disk = new ServedDisk(runDir, runDir);
  expect(disk.isStuck()).toBe(false);

  const waiting = join(runDir, WAITING_FILE);
  writeFileSync(waiting, "");
  expect(disk.isStuck()).toBe(false);

  const earlier = new Date(Date.now() - 6000);
  utimesSync(waiting, earlier, earlier);
  expect(disk.isStuck()).toBe(true);
});
