// One greedy command must not cost the session.
import { beforeAll, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Barista } from "../../src/sdk/index.js";
import { debianImage } from "../support/debian-image.js";
import { eventually } from "../support/driver.js";
import { runtimesThat } from "../support/matrix.js";
import { onEachRuntime } from "../support/runtimes.js";

const MEM_MIB = 512;
/** More than any offender has when it is killed, so that the size of a process cannot be what decides. */
const KEPT_MIB = 300;
const OUT_OF_MEMORY = `ran out of memory: mem_mib is ${MEM_MIB}`;

/** Holds its memory, and runs each line that is written to /run/orders. */
const AGENT = `
import os
kept = b"x" * (${KEPT_MIB} << 20)
os.mkfifo("/run/orders")
while True:
    exec(open("/run/orders").read())`;
const TAKE_MEMORY = ["python3", "-c", "x = b'x' * (900 << 20)"];

const local = runtimesThat().filter((name) => name !== "hypeman");

onEachRuntime(({ node, runtime }) => {
  let id: string;
  let barista: Barista;
  let before: string;
  /** The workload is a shell, so its large child has no more protection than any other process. */
  const session = (startCmd = ["sh", "-c", 'python3 -c "$0"; exit 3', AGENT]) =>
    node.run(debianImage(), {
      resources: { memMib: BigInt(MEM_MIB), vcpu: 2 },
      process: { startCmd, readyCmd: ["test", "-p", "/run/orders"] },
    });
  const exec = async (command: string | string[]) => (await barista.connect(id)).exec(command);
  /** Has the workload run a line of Python, and gives what that printed. */
  async function order(line: string, instanceId = id) {
    const script = `print(${line}, file=open("/run/answer", "w"), flush=True)`;
    await node.sh(instanceId, "rm -f /run/answer");
    await node.exec(instanceId, ["tee", "/run/orders"], { stdin: script });
    return eventually(async () =>
      (await node.exec(instanceId, ["cat", "/run/answer"])).stdout.trim(),
    );
  }
  /** The workload's process and memory, and a bystander that is a command. */
  const survivors = async () =>
    [
      await order("os.getpid(), len(kept)"),
      await node.sh(id, "cat /proc/$(cat /run/bystander)/cmdline"),
    ].join();

  beforeAll(async () => {
    id = await session();
    barista = new Barista({ node: node.socket });
    await node.sh(id, "bash -c 'sleep 9999; :' >/dev/null 2>&1 & echo $! >/run/bystander");
    // Until the agent has seen the memory steady, the workload counts as having just grown.
    await node.sh(id, "sleep 2");
    before = await survivors();
    return () => barista.close();
  });

  /** A bomb's dead processes hold their slots until they are reaped, which the subshell finds out. */
  const untilFew = () =>
    eventually(async () => {
      const { stdout } = await node.exec(id, ["sh", "-c", "(:) && echo /proc/[0-9]*/exe"]);
      return stdout && stdout.split(" ").length < 100;
    });

  async function expectKilled(command: string | string[], reason = OUT_OF_MEMORY) {
    const startedMs = Date.now() - 2000;
    const result = await exec(command);
    expect(result).toMatchObject({ exitCode: 137, killReason: expect.stringContaining(reason) });
    const { lastLimit } = await node.get(id);
    expect(lastLimit.detail).toContain(reason);
    expect(Number(lastLimit.at.seconds) * 1000).toBeGreaterThan(startedMs);
    await untilFew();
    expect(await survivors()).toBe(before);
  }

  test("a command that fits is left alone, and one that is killed by hand is not blamed on memory", async () => {
    expect((await exec(["python3", "-c", "x = b'x' * (150 << 20)"])).exitCode).toBe(0);
    expect(await exec("kill -9 $$")).toEqual({ exitCode: 137, stdout: "", stderr: "" });
    expect((await node.get(id)).lastLimit).toBeUndefined();
  });

  test("a command that takes too much at once is killed, and says why", async () => {
    await expectKilled(TAKE_MEMORY);
  });

  test("so is one that takes it in a loop", () =>
    expectKilled(["node", "-e", "for (const all = []; ; ) all.push(Buffer.alloc(1 << 20, 1))"]));

  // With a count, it could finish on lent memory before the agent looks.
  test("so is one that takes it in a single system call", () =>
    expectKilled(["dd", "if=/dev/zero", "of=/dev/null", "bs=1500M"]));

  test("so is one that fills a folder in memory, and the file can then be deleted", async () => {
    await expectKilled("exec cat /dev/zero >/dev/shm/big");
    await node.sh(id, "rm /dev/shm/big");
  });

  test("a process that has long held a file in memory is not taken for the offender", async () => {
    await node.sh(id, "head -c 140M /dev/zero >/dev/shm/old; sleep 1");
    await order("globals().setdefault('old', open('/dev/shm/old'))");
    await expectKilled(TAKE_MEMORY);
    await order("old.close(), os.remove(old.name)");
  });

  test("the workload's own greedy child is killed, and no other process", async () => {
    const line = `__import__("subprocess").call(${JSON.stringify(TAKE_MEMORY)})`;
    expect(await order(line)).toBe("-9");
    expect(await survivors()).toBe(before);
  });

  test("it is the same after a pause, and while no node runs", async () => {
    if (runtime !== "fake") await node.pause(id).then(() => node.resume(id));
    const later = `sleep 2; python3 -c "${TAKE_MEMORY[2]}"; echo $? >/run/code`;
    await node.exec(id, ["sh", "-c", `(${later}) >/dev/null 2>&1 &`]);
    await node.kill("SIGKILL");
    await new Promise((resolve) => setTimeout(resolve, 4000));
    await node.launch();
    expect(await node.sh(id, "until cat /run/code; do sleep 0.1; done")).toBe("137");
    expect(await survivors()).toBe(before);
  });

  if (runtime === "runsc")
    test("a pause in the middle of a greedy system call loses nothing", async () => {
      // Unlike zeros, these pages are saved, and must fit at the restore.
      const greedy = "dd if=/dev/urandom of=/dev/null bs=900M count=1";
      const script = `touch /run/begun; ${greedy}; echo $? >/run/ended`;
      await node.sh(
        id,
        `(${script}) >/dev/null 2>&1 & until [ -e /run/begun ]; do :; done; sleep 0.1`,
      );
      await node.pause(id);
      await node.resume(id, { requireMemory: true });
      await node.sh(id, "until [ -s /run/ended ]; do sleep 0.1; done");
      expect(await survivors()).toBe(before);
    });

  test.each([
    // On a busy host, gVisor's hangup could otherwise end it before the kill.
    ["a shell's", ["bash", "-c", "trap '' HUP; f() { f | f & }; f; sleep 999 & wait"]],
    ["one that spins", ["perl", "-e", "fork while 1"]],
    ["one that leaves its session", ["perl", "-MPOSIX", "-e", "(fork // 1) or setsid while 1"]],
    ["one of idle processes", ["bash", "-c", "while :; do sleep 999 & done"]],
  ])("a fork bomb is killed: %s", async (_, command) => {
    // Otherwise the bomb could run out of memory first.
    await order("globals().update(kept='little')");
    before = await survivors();
    await expectKilled(command, "limit of 256 processes");
  });

  test("the workload's own fork bomb is killed, and no other process", async () => {
    const bomb = ["bash", "-c", "f() { f | f & }; f; sleep 999 & wait"];
    // No command can run until it is over.
    const script = `__import__("subprocess").call(${JSON.stringify(bomb)})`;
    const { lastLimit } = await node.get(id);
    await node.exec(id, ["tee", "/run/orders"], { stdin: script });
    await node.until(id, (instance) => instance.lastLimit.at.seconds > lastLimit.at.seconds);
    await untilFew();
    expect(await survivors()).toBe(before);
  });

  test("a workload that grows too large goes last, and its end is explained", async () => {
    const own = await session(["python3", "-c", AGENT]);
    const hog = "import time; x = b'x' * (150 << 20); print(flush=True); time.sleep(999)";
    const command = await (await barista.connect(own)).spawn(["python3", "-c", hog]);
    await new Promise((resolve) => command.stdout.once("data", resolve));
    await order("len(globals().setdefault('more', b'x' * (130 << 20)))", own);
    expect((await command.wait()).code).toBe(137);

    await node
      .exec(own, ["tee", "/run/orders"], { stdin: "most = b'x' * (400 << 20)" })
      .catch(() => {});
    const { stopReason } = await node.untilState(own, InstanceState.STOPPED);
    expect(stopReason).toMatchObject({
      exitCode: 137,
      detail: expect.stringContaining(OUT_OF_MEMORY),
    });
  });
}, local);
