import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { Barista } from "../../src/sdk/index.js";
import { IS_FULL } from "../support/extent.js";
import { nodeForTest } from "../support/fixtures.js";
import { changedBundle } from "../support/guest-bundle.js";
import { runSession, SESSION } from "../support/session.js";

const DRAWS = 64;
// The kernel takes random bytes for itself too, which may shift the draws by a few places. One vCPU
// keeps them in one sequence.
const DRAW = `dd if=/dev/urandom bs=16 count=${DRAWS} | od -An -tx1 >>/tmp/draws`;
const RNDRESEEDCRNG = String(0x5207);
/** A request that the kernel accepts and ignores. */
const RNDZAPENTCNT = String(0x5204);

/** Restores one snapshot twice, and counts the draws inside the hook that both lives had. */
async function sharedDraws(args: string[] = []) {
  const node = await nodeForTest({ runtimes: ["microvm"], args });
  const hooks = { preSnapshotCmd: ["/reseed"], postRestoreCmd: ["sh", "-c", DRAW] };
  const id = await runSession(node, { hooks, resources: { ...SESSION.resources, vcpu: 1 } });
  // With the kernel's own reseed far off, only the restore duty can set two lives apart.
  const program = join(node.dir, "reseed");
  const source = fileURLToPath(new URL("../microvm/reseed.c", import.meta.url));
  await run("musl-gcc", ["-static", "-o", program, source]);
  const barista = new Barista({ node: node.socket });
  const { files } = await barista.connect(id);
  await files.writeFile("/reseed", await readFile(program), { mode: 0o755 });
  barista.close();

  expect((await node.pause(id)).degraded).toBe("");
  const snapshotId = await node.snapshot(id);
  const cwd = join(node.dataDir, "snapshots", snapshotId);
  const bytes = () =>
    run("sh", ["-c", "cksum memory/memory.img memory/devices.bin disk/disk*"], { cwd });
  const saved = await bytes();

  const lives: string[][] = [];
  for (const _ of [1, 2]) {
    expect((await node.resumeSnapshot(snapshotId, { requireMemory: true })).degraded).toBe("");
    // The file is memory. It has one hook's lines, so this life began at the snapshot.
    const draws = (await node.sh(id, "cat /tmp/draws")).split("\n").map((line) => line.trim());
    expect(new Set(draws).size).toBe(DRAWS);
    await node.stop(id, 0);
    expect(await bytes()).toBe(saved);
    lives.push(draws);
  }
  return lives[0].filter((draw) => lives[1].includes(draw)).length;
}

test("T9: the same bytes restored twice draw different numbers inside the hook", async () => {
  expect(await sharedDraws()).toBe(0);
});

if (IS_FULL) {
  test("T9's control: with the entropy credited and the reseed left out, the draws are equal", async () => {
    const bundle = await changedBundle((agent) => {
      expect(agent.split(RNDRESEEDCRNG)).toHaveLength(2);
      return agent.replace(RNDRESEEDCRNG, RNDZAPENTCNT);
    });
    expect(await sharedDraws(["--guest-bundle", bundle])).toBeGreaterThan(DRAWS / 2);
  });
}
