// Times the compatibility test's coding session in an instance, beside the same session under runc.
// Its arguments are the runsc binaries to measure. The default is the one that a node would use.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdir, mkdtemp, writeFile } from "node:fs/promises";
import { cpus, release } from "node:os";
import { join } from "node:path";
import { isDeepStrictEqual, parseArgs } from "node:util";
import { findProgram, run } from "../src/host/programs.js";
import { ImageStore } from "../src/images/image-store.js";
import { findRunsc } from "../src/runtimes/runsc/binary.js";
import { containerConfig } from "../src/runtimes/runsc/config.js";
import {
  AGENT_COMMAND,
  agentFiles,
  agentInstance,
  workThroughTasks,
} from "../test/support/coding-session.js";
import { debianImage } from "../test/support/debian-image.js";
import { startNode, type TestNode } from "../test/support/node.js";
import { Samples } from "./samples.js";

const { values, positionals } = parseArgs({
  options: { rounds: { type: "string", default: "5" } },
  allowPositionals: true,
});
const runc = findProgram("runc") ?? "/usr/local/lib/barista-test/usr/sbin/runc";
const [runcVersion] = (await run(runc, ["--version"])).split("\n");
console.log(`${runcVersion}, Linux ${release()}, ${cpus().length} x ${cpus()[0]?.model}`);
console.log(`${values.rounds} rounds; median (p95) in ms`);

for (const path of positionals.length > 0 ? positionals : [undefined]) {
  const runsc = await findRunsc(path);
  const side = `gVisor ${runsc.release}`;
  const node = await startNode({ env: { BARISTA_RUNSC: runsc.path } });
  try {
    const pulled = await node.pull(debianImage());
    const image = await new ImageStore(`${node.dataDir}/images`).get(pulled?.digest ?? "");
    const samples = new Samples();
    for (let round = 0; round < Number(values.rounds); round++) {
      const ours = await inInstance(node, (agent) => timeSession(samples, side, agent));
      const theirs = await underRunc(node.dir, image, (agent) =>
        timeSession(samples, "runc", agent),
      );
      const odd = ours.find((call, n) => !isDeepStrictEqual(call, theirs[n]));
      if (odd) throw new Error(`"${odd.title}" gave another result under runc.`);
    }
    console.log(`\n${samples.table(side, "runc")}`);
  } finally {
    await node.close();
  }
}

async function timeSession(samples: Samples, side: string, agent) {
  const calls = await samples.time("Whole session", side, () =>
    workThroughTasks(agent, { aroundTask: (task, work) => samples.time(task, side, work) }),
  );
  const failed = calls.find(({ status }) => status !== "completed");
  if (failed) throw new Error(`"${failed.title}" failed under ${side}: ${failed.output}`);
  return calls;
}

async function inInstance(node: TestNode, use) {
  const instance = await agentInstance(node);
  const agent = await instance.spawn(AGENT_COMMAND);
  agent.stderr.pipe(process.stderr, { end: false });
  const result = await use(agent);
  await agent.wait();
  await instance.destroy();
  return result;
}

/** The same image, capabilities and memory folders as an instance has, on an overlay of the host. */
async function underRunc(parent: string, image, use) {
  const dir = await mkdtemp(join(parent, "runc-"));
  const file = (name: string) => join(dir, name);
  for (const name of ["upper", "work", "rootfs"]) await mkdir(file(name));
  const env = { ...image.config.env, HOME: "/root" };
  const options = { hostname: "localhost", argv: AGENT_COMMAND, env, resources: { memMib: 4096n } };
  const config = containerConfig({ file }, { ...options, traits: {} });
  config.mounts = [
    { destination: "/dev", type: "tmpfs", source: "tmpfs" },
    { destination: "/dev/pts", type: "devpts", source: "devpts", options: ["newinstance"] },
    ...config.mounts.filter(({ type }) => type !== "bind"),
  ];
  config.process.rlimits = [];
  config.linux.namespaces = config.linux.namespaces.map(({ type }) => ({ type }));
  await writeFile(file("config.json"), JSON.stringify(config));

  const layers = `lowerdir=${image.rootfs},upperdir=${file("upper")},workdir=${file("work")}`;
  await run("mount", ["-t", "overlay", "-o", layers, "overlay", file("rootfs")]);
  try {
    for (const [path, content] of Object.entries(await agentFiles())) {
      await writeFile(file(`rootfs${path}`), content);
    }
    const args = [`--root=${file("state")}`, "run", `barista-bench-${process.pid}`];
    const agent = spawn(runc, args, { cwd: dir, stdio: ["pipe", "pipe", "inherit"] });
    const exit = once(agent, "exit");
    return await use(agent).finally(() => {
      agent.stdin.end();
      return exit;
    });
  } finally {
    await run("umount", [file("rootfs")]);
  }
}
