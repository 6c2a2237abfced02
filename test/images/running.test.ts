import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { afterEach, expect, onTestFinished, test, vi } from "vitest";
import { ARCH } from "../../src/host/machine.js";
import { run } from "../../src/host/programs.js";
import { nodeForFile } from "../support/fixtures.js";
import { admitOnly, startRegistry } from "../support/registry.js";
import { scratchDir } from "./fixtures.js";
import { file, folder, hardLink, layeredImage, program, shell } from "./layers.js";

vi.stubEnv("NO_PROXY", "*");
const node = await nodeForFile();
afterEach(() => node.destroyAll());

const MUSL_LOADER = `/lib/ld-musl-${ARCH}.so.1`;
const resources = { memMib: 128n, diskMib: 64n };

async function probe(path: string, ...flags: string[]) {
  const built = join(scratchDir(), "probe");
  await run("musl-gcc", [
    ...flags,
    "-o",
    built,
    fileURLToPath(new URL("probe.c", import.meta.url)),
  ]);
  return program(path, built);
}

/** Runs the image, and gives what the probe says as the workload and as a command. */
async function runProbe(image: string, path: string, process = {}) {
  const readyCmd = [path, "workload"];
  const id = await node.run(image, { resources, process: { readyCmd, ...process } });
  const says = async (cmd: string[], start = {}) => (await node.exec(id, cmd, start)).stdout;
  return { id, says, workload: await says(readyCmd), command: await says([path]) };
}

test("a musl image of 200 layers runs as it says, with its whiteouts and hard links", async () => {
  const numbered = Array.from({ length: 197 }, (_, at) => [
    file(`layers/${at}`),
    file("last", `${at}\n`),
  ]);
  const base = [
    ...shell(),
    program(MUSL_LOADER, MUSL_LOADER),
    await probe("opt/bin/probe"),
    file("etc/passwd", "app:x:1000:100::/home/app:/bin/sh\n"),
    file("etc/group", "users:x:100:\nstaff:x:50:app\n"),
    ...["gone", "gone-too/deep/file", "opaque/old", "opaque/sub/old", "was-folder/file"].map(
      (path) => file(`data/${path}`),
    ),
    file("data/first", "shared\n"),
    hardLink("data/second", "data/first"),
  ];
  const changes = [
    ...[".wh.gone", ".wh.gone-too", "opaque/early", "opaque/.wh..wh..opq", "opaque/new"].map(
      (path) => file(`data/${path}`),
    ),
    file("data/was-folder"),
    hardLink("data/third", "data/first"),
  ];
  const config = {
    User: "app",
    WorkingDir: "/srv/not yet",
    Env: ["PATH=/opt/bin:/bin", "MODE=a=b $c"],
    Entrypoint: ["probe", "entry point"],
    Cmd: ["default", ""],
  };
  const image = layeredImage({ layers: [base, changes, ...numbered, [folder("data")]], config });

  const { id, says, workload, command } = await runProbe(image, "probe");
  const asImageSays =
    "1000:100 groups 100 50 in /srv/not yet, HOME=/home/app MODE=a=b $c, known host,";
  const sorted = (text: string) => text.replace("groups 50 100", "groups 100 50");
  expect(sorted(workload)).toBe(`${asImageSays} [entry point] [default] []`);
  expect(sorted(command)).toBe(asImageSays);
  expect(await says(["probe"], { user: "7:staff", workdir: "/opt", env: { MODE: "own" } })).toBe(
    "7:50 groups 50 in /opt, HOME=/ MODE=own, known host,",
  );

  const sh = async (line: string) => (await node.sh(id, line)).split(/\s+/);
  expect(await sh("busybox ls /layers | busybox wc -l; busybox cat /last")).toEqual(["197", "196"]);
  expect(await sh("cd /data; busybox find * -type f | busybox sort")).toEqual(
    "first opaque/early opaque/new second third was-folder".split(" "),
  );
  const links = await sh("cd /data; busybox stat -c %h:%i first second third");
  expect(links).toEqual(Array(3).fill(expect.stringMatching(/^3:/)));
  expect(new Set(links).size).toBe(1);
});

test("one static file from a private registry's index runs, and is paused and resumed", async () => {
  const config = { User: "65532", Entrypoint: ["/probe", "entry"], Cmd: ["default"] };
  const source = layeredImage(
    { architecture: "s390x", layers: [[file("foreign")]] },
    { layers: [[await probe("probe", "-static")]], config },
  );

  const registry = await startRegistry();
  onTestFinished(() => registry.stop());
  const { image, digest } = await registry.push(source, "app:v1", "--all", "--preserve-digests");
  registry.gate = admitOnly("me:secret");
  const home = join(node.dir, "home");
  await node.restart("SIGTERM", { env: { HOME: home, DOCKER_CONFIG: "" } });
  await expect(node.pull(image)).rejects.toThrow(`${home}/.docker/config.json`);
  await mkdir(join(home, ".docker"), { recursive: true });
  const auths = { [registry.address]: { auth: btoa("me:secret") } };
  await writeFile(join(home, ".docker/config.json"), JSON.stringify({ auths }));
  expect((await node.pull(image))?.digest).toBe(digest);

  const process = { args: ["given"], env: { MODE: "set" } };
  const { id, says, workload, command } = await runProbe(image, "/probe", process);
  expect(command).toBe("65532:0 groups 0 in /, HOME=/ MODE=set, known host,");
  expect(workload).toBe(`${command} [entry] [given]`);

  await node.pause(id);
  await node.resume(id, { requireMemory: true });
  expect(await says(["/probe", "workload"])).toBe(workload);

  const replaced = { startCmd: ["/probe", "other"], user: "1:2", workdir: "/work" };
  expect((await runProbe(image, "/probe", replaced)).workload).toBe(
    "1:2 groups 2 in /work, HOME=/ MODE=(null), known host, [other]",
  );
});
