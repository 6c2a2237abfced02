import { existsSync, readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { afterEach, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { cliFor, Launched } from "../cli/cli.js";
import { nodeForFile } from "../support/fixtures.js";
import { runtimesThat } from "../support/matrix.js";
import { CLI } from "../support/node.js";
import { onEachRuntime } from "../support/runtimes.js";
import { livesOf, runSession } from "../support/session.js";

const CHANGES = `rm /bin/yes; rm -r /home; mkdir /home; mv /root /moved; echo kept >/file; ln /file /hard; chown 7:8 /file
  chmod 4711 /file; ln -s /etc /link; truncate -s 1G /sparse; echo scratch >/tmp/scratch`;
const LOOK = `stat -c '%n %u:%g %a %h %s %Y' /file /link /sparse; stat -c '%n %a %Y' /moved; ls -d /bin/ye* /home/* /root 2>&1; true`;

onEachRuntime(async ({ node, can, settings }) => {
  const other = await nodeForFile(settings);
  afterEach(() => Promise.all([node.destroyAll(), other.destroyAll()]));
  const [here, there] = [cliFor(node.socket), cliFor(other.socket)];
  const file = join(node.dir, "session.capsule");

  test("an empty node gets a session back, paused, with its memory, its files and its settings", async () => {
    const policy = { name: "agent", ttlSeconds: 3600n, ports: [{ port: 8000 }] };
    const id = await runSession(
      node,
      { labels: { team: "red" }, network: { allowDomains: ["api.test"] } },
      { policy },
    );
    await node.sh(id, CHANGES);
    const [lives, seen] = [await livesOf(node, id), await node.sh(id, LOOK)];
    await here.barista("export", "agent", "-o", file);
    expect(statSync(file).mode & 0o777).toBe(0o600);
    expect(await livesOf(node, id)).toEqual(lives);
    await node.stop(id);

    const copy = await there.barista("import", file);
    expect(await other.get(copy)).toMatchObject({
      state: InstanceState.PAUSED,
      policy,
      spec: { labels: { team: "red" }, network: { allowDomains: ["api.test"] } },
    });
    await other.restart("SIGKILL");
    await other.resume(copy, { requireMemory: true });
    expect(await livesOf(other, copy)).toEqual(lives);
    expect(await other.sh(copy, `${LOOK}; cat /tmp/scratch`)).toBe(`${seen}\nscratch`);
    for (const { dataDir } of [node, other])
      expect(readdirSync(join(dataDir, "capsules"))).toEqual([]);

    // What has no memory comes back stopped. Here it goes through a pipe, and its name is taken.
    const line =
      '"$0" export --node "$1" agent | gzip -1 | gunzip | "$0" import --node "$2" --name again -';
    const { stdout, stderr } = await new Launched([
      "bash",
      "-c",
      line,
      CLI,
      node.socket,
      other.socket,
    ]).finish();
    expect(stdout, stderr).toMatch(/^\w{26}\n$/);
    expect(await other.get("again")).toMatchObject({ state: InstanceState.STOPPED });
    expect(await there.barista("cp", "again:/file", join(other.dir, "read"))).toBe("");
    await other.start("again");
    expect(await other.sh("again", LOOK)).toBe(seen);
  });

  test.each(can.mounts ? [true] : [])(
    "a compacted snapshot travels with its volume, if asked",
    async () => {
      await here.barista("volume", "create", "data", "--size-mib", "16");
      const id = await runSession(node, {
        mounts: [{ source: { case: "volume", value: "data" }, path: "/data" }],
      });
      await node.sh(id, "echo in-volume >/data/a; sleep 1000 </data/a >/dev/null 2>&1 &");
      const lives = await livesOf(node, id);
      await node.snapshot(id, "good");
      await node.gc();

      expect((await here.attempt("export", "good", "-o", file)).stderr).toContain(
        "lacks the files that are mounted at /data",
      );
      expect((await there.attempt("import", file)).stderr).toContain('no volume "data"');
      await here.barista("export", "good", "-o", file, "--with-volumes");
      const copy = await there.barista("import", file);
      expect(await other.resume(copy, { requireMemory: true })).toMatchObject({ degraded: "" });
      expect(await livesOf(other, copy)).toEqual(lives);
      expect(await other.sh(copy, "cat /data/a; echo more >/data/b")).toBe("in-volume");
      expect((await there.attempt("import", file)).stderr).toContain('a volume "data" already');

      expect((await here.attempt("export", "missing", "-o", `${file}.not`)).code).not.toBe(0);
      expect(existsSync(`${file}.not`)).toBe(false);
    },
  );
}, runtimesThat("capsuleExport"));
