import { readFileSync } from "node:fs";
import { join } from "node:path";
import Database from "better-sqlite3";
import { ulid } from "ulid";
import { expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Queries } from "../../src/journal/queries.js";
import { eventually } from "../support/driver.js";
import { nodeForFile, nodeForTest } from "../support/fixtures.js";
import { pidsOf } from "../support/host.js";
import { runSession, SESSION } from "../support/session.js";

const node = await nodeForFile();

function tokenOf(id: string, { dataDir } = node) {
  const db = new Database(join(dataDir, "journal.db"), { readonly: true });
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

test("no token and no variable's value reaches a log, an event, the host's processes or a command", async () => {
  const open = await nodeForTest({ args: ["--listen", "127.0.0.1:0", "--log-level", "debug"] });
  const secret = ulid();
  const hooks = { preSnapshotCmd: ["sh", "-c", 'echo "bad key $API_KEY" >&2; exit 1'] };
  const process = { ...SESSION.process, env: { API_KEY: secret }, user: "app" };
  const id = await runSession(open, { process: { ...process, startCmd: [], readyCmd: [] }, hooks });
  const tokens = [tokenOf(id, open), readFileSync(join(open.dataDir, "token"), "utf8").trim()];

  const inside = await open.sh(
    id,
    "env; cat /proc/*/environ /proc/*/cmdline /.barista-boot/* 2>&1; :",
  );
  expect(inside).toContain(`API_KEY=${secret}`);
  const onHost = pidsOf(id).map((pid) =>
    ["cmdline", "environ"].map((it) => readFileSync(`/proc/${pid}/${it}`)),
  );
  const pause = await open.pause(id);
  expect(pause.degraded).toContain("bad key $API_KEY");
  const events = (await open.events(id, ({ state }) => state === InstanceState.PAUSED)).map(
    (it) => it.message,
  );

  for (const token of tokens) expect(inside).not.toContain(token);
  for (const text of [...tokens, secret])
    expect(String([open.log, events, onHost])).not.toContain(text);
});
