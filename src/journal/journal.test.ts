import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { systemClock } from "../core/clock.js";
import { Journal } from "./journal.js";
import { openDatabase } from "./schema.js";
import { directWriter } from "./writer.js";

test("a rehearsal does not see a commit that lands in the middle of it", () => {
  const dir = mkdtempSync(join(tmpdir(), "barista-journal-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const [reading, writing] = [1, 2].map(() => openDatabase(join(dir, "journal.db")));
  const journal = new Journal(reading, directWriter(writing), systemClock);

  const seen = journal.rehearse(({ read }) => {
    const before = read.setting("colour");
    writing.exec("INSERT INTO settings VALUES ('colour', 'red')");
    return [before, read.setting("colour")];
  });
  expect(seen).toEqual([undefined, undefined]);
  expect(journal.read.setting("colour")).toBe("red");
});
