import { afterAll, beforeAll, expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { cliFor } from "../cli/cli.js";
import { nodeForFile } from "../support/fixtures.js";
import { startRegistry } from "../support/registry.js";
import { livesOf, runSession } from "../support/session.js";

const node = await nodeForFile();
const registry = await startRegistry();
afterAll(() => registry.stop());
const { barista, attempt } = cliFor(node.socket);

const CHANGES = String.raw`
  echo kept >/root/new; ln /root/new /root/hard; chown 1000:5 /root/new; chmod 4710 /root/new
  rm /bin/yes; rm -r /home; mkdir /home; mv /etc/group /group; echo x >"/root/$(printf 'odd\377\n.')"
  truncate -s 16M /sparse; ln -s /etc /link; echo scratch >/tmp/scratch`;
const LOOK = `stat -c '%n %u:%g %a %h %s' /root/new /sparse /link; ls -d /bin/ye* /home/* /etc/gro* /group /tmp/scratch 2>/dev/null
  cat /root/odd*; echo "[$KEY]"`;
const SEEN =
  "/root/new 1000:5 4710 2 5\n/sparse 0:0 644 1 16777216\n/link 0:0 777 1 4\n/group\nx\n[]";

let id: string;
beforeAll(async () => {
  id = await runSession(node);
  await barista("update", id, "-e", "KEY=secret");
  await node.sh(id, CHANGES);
});

async function lookIn(image: string) {
  const made = await barista("run", "--mem-mib", "128", "--entrypoint", "sleep", image, "1000");
  return node.sh(made, LOOK).finally(() => node.destroy(made));
}

test("an image of a running instance has its files and none of its variables, and it runs on", async () => {
  const lives = await livesOf(node, id);
  expect(await barista("commit", id, "changed")).toMatch(/^sha256:\w{64}$/);
  expect(await livesOf(node, id)).toEqual(lives);
  expect(await node.snapshots(id)).toEqual([]);
  await node.destroy(id);
  await barista("gc");
  expect(await lookIn("changed")).toBe(SEEN);
});

test("a pushed image is one that other tools read, and comes back the same", async () => {
  await node.destroyAll();
  const reference = `${registry.address}/team/changed:2`;
  const digest = await barista("push", "changed", reference);
  const inspect = ["inspect", "--tls-verify=false", `docker://${reference}`];
  expect(JSON.parse(await run("skopeo", inspect))).toMatchObject({ Digest: digest, Os: "linux" });
  await barista("gc", "--all");
  expect(await lookIn(reference)).toBe(SEEN);
});

test("a push says what is missing", async () => {
  expect((await attempt("push", "nothing")).stderr).toContain('There is no image "nothing"');
  registry.gate = (_, response) => response.writeHead(401, { "www-authenticate": "Basic" }).end();
  const { stderr } = await attempt("push", `${registry.address}/team/changed:2`);
  expect(stderr).toMatch(/log in|login/i);
});
