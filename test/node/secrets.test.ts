import { readFileSync } from "node:fs";
import { join } from "node:path";
import Database from "better-sqlite3";
import { ulid } from "ulid";
import { expect, test } from "vitest";
import { Queries } from "../../src/journal/queries.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { runSession, SESSION } from "../support/session.js";

const node = await nodeForFile();

function tokenOf(id: string) {
  const db = new Database(join(node.dataDir, "journal.db"), { readonly: true });
  const { token } = new Queries(db).instance(id).bootstrap;
  db.close();
  return token;
}

test("a destroyed instance's token and environment leave the journal's files with its last snapshot", async () => {
  const journal = () =>
    Buffer.concat(
      ["journal.db", "journal.db-wal"].map((name) => readFileSync(join(node.dataDir, name))),
    );
  async function runWithSecrets() {
    const secret = ulid();
    // A record this long spills into pages of its own.
    const env = { SECRET: secret, LONG: secret.repeat(500) };
    const id = await runSession(node, { process: { ...SESSION.process, env } });
    await node.pause(id);
    const token = tokenOf(id);
    const areStored = () => [secret, token].map((text) => journal().includes(text));
    expect(areStored()).toEqual([true, true]);
    return { id, areStored, untilGone: () => eventually(() => !areStored().includes(true)) };
  }

  const [plain, kept] = [await runWithSecrets(), await runWithSecrets()];
  await node.destroy(kept.id, { keepSnapshots: true });
  await node.destroy(plain.id);
  await plain.untilGone();
  expect((await node.get(plain.id)).spec.process.env).toEqual({});

  expect(kept.areStored()).toEqual([true, true]);
  await node.deleteSnapshot((await node.get(kept.id)).latestSnapshotId);
  await kept.untilGone();
});
