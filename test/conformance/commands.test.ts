import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { afterAll, afterEach, expect, test } from "vitest";
import { Barista, Code, InstanceState } from "../../src/sdk/index.js";
import { eventually } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";
import { seeded } from "../support/workload.js";

const image = await busyboxImage();
const MIB = 1 << 20;

onEachRuntime(({ node, can }) => {
  const barista = new Barista({ node: node.socket });
  afterEach(() => node.destroyAll());
  afterAll(() => barista.close());

  const hasExited = async (box, id: string) =>
    (await box.processes()).find(({ processId }) => processId === id).exit;

  test("a command is collected by the time that its client has its result", async () => {
    const box = await barista.run(image);
    for (let round = 0; round < 5; round++) {
      await box.exec(["echo", "hello"]);
      expect((await box.processes()).filter(({ collected }) => !collected)).toEqual([]);
    }
  });

  test("a command's streams lose and repeat no byte, whatever cuts them", async () => {
    const box = await barista.run(image);
    const command = await box.spawn("tee /dev/stderr; exit 3");
    const hashes = {
      stdin: createHash("sha1"),
      stdout: createHash("sha1"),
      stderr: createHash("sha1"),
    };
    let receivedBytes = 0;
    for (const name of ["stdout", "stderr"]) {
      command[name].on("data", (data) => {
        hashes[name].update(data);
        receivedBytes += data.length;
      });
    }

    const random = seeded();
    let isCutting = true;
    const feeding = (async () => {
      while (isCutting) {
        const data = randomBytes(1 + Math.floor(random() * 200_000));
        hashes.stdin.update(data);
        if (!command.stdin.write(data)) await once(command.stdin, "drain");
        await setTimeout(5);
      }
      command.stdin.end();
    })();
    const cuts = [() => node.restart("SIGKILL"), () => node.restart("SIGTERM")];
    if (can.liveCheckpoint) cuts.push(() => node.checkpoint(box.id));
    if (can.memorySnapshot) {
      const cycle = () => node.pause(box.id).then(() => node.resume(box.id));
      cuts.push(cycle, cycle, () =>
        node
          .pause(box.id)
          .then(() => node.restart())
          .then(() => node.resume(box.id)),
      );
    }
    for (const cut of cuts) {
      const before = receivedBytes;
      await eventually(() => receivedBytes > before + MIB);
      await cut();
    }
    isCutting = false;
    await feeding;

    expect((await command.wait()).code).toBe(3);
    await eventually(() => command.stdout.readableEnded && command.stderr.readableEnded);
    const [sent, ...received] = Object.values(hashes).map((hash) => hash.digest("hex"));
    expect(received).toEqual([sent, sent]);
  });

  test("a command is left, listed, joined by another client and killed with its whole tree", async () => {
    const box = await barista.run(image);
    const first = await box.spawn(
      "echo one; read word; echo $word; (setsid sleep 987 &) ; setsid sleep 987 & wait",
    );
    await once(first.stdout, "data");
    await first.detach();
    await expect(first.wait()).rejects.toThrow("detached");
    expect(await box.processes()).toMatchObject([
      { processId: first.id, clients: 0, outputBytes: 4n },
    ]);

    const second = await box.attach(first.id);
    second.stdin.write("two\n");
    expect(String(await once(second.stdout, "data"))).toBe("two\n");
    await eventually(
      async () => (await node.sh(box.id, "ps")).match(/ sleep 987$/gm)?.length === 2,
    );
    await box.kill(first.id, "kill");
    expect(await second.wait()).toMatchObject({ code: 137, signal: 9 });
    // Only the daemon that left both the session and the family is beyond reach.
    expect((await node.sh(box.id, "ps")).match(/ sleep 987$/gm)).toHaveLength(1);

    const late = await box.attach(first.id, { offset: 0 });
    expect(await text(late.stdout)).toBe("one\ntwo\n");
    expect((await late.wait()).code).toBe(137);
    await expect(box.kill(box.id)).rejects.toMatchObject({ code: Code.NotFound });
    await expect(box.attach(box.id)).rejects.toMatchObject({ code: Code.NotFound });
  });

  test("a killed script does not carry on when its children die", async () => {
    const box = await barista.run(image);
    // Listed by name, process 100 comes before process 99. So the children get the longer ids.
    const command = await box.spawn(`
      me=$$; until last=$!; [ \${#last} -gt \${#me} ]; do : & wait; done
      setsid sleep 987 & first=$!
      for n in $(seq 30); do setsid sleep 987 & done
      until [ $(ps | grep -c ' sleep 987$') = 31 ]; do sleep 0.1; done
      echo ready; wait $first; exit 0`);
    await once(command.stdout, "data");
    await box.kill(command.id, "kill");
    expect(await command.wait()).toMatchObject({ code: 137, signal: 9 });
  });

  test("unread output is bounded: a detached command drops the oldest and says so, or else waits", async () => {
    const box = await barista.run(image);
    const flood = `head -c ${9 * MIB} /dev/zero; exit 5`;
    const waiting = await box.spawnDetached(flood, { keepAllOutput: true });
    const dropping = await box.spawnDetached(flood);
    const abandoned = new Barista({ node: node.socket });
    const { id: cutOff } = await (await abandoned.connect(box.id)).spawn(`read go; ${flood}`);
    abandoned.close();
    const poke = await box.attach(cutOff);
    poke.stdin.end();
    expect((await eventually(() => hasExited(box, dropping))).code).toBe(5);
    expect(await hasExited(box, waiting)).toBeUndefined();

    const read = async (command) => {
      const [{ length }, { code }] = await Promise.all([text(command.stdout), command.wait()]);
      return { code, total: length + command.droppedBytes, dropped: command.droppedBytes > 0 };
    };
    const whole = { code: 5, total: 9 * MIB, dropped: false };
    expect(await read(await box.attach(dropping))).toEqual({ ...whole, dropped: true });
    expect(await read(await box.attach(waiting))).toEqual(whole);
    expect(await read(poke)).toEqual(whole);
  });

  test("a client is told when its command is gone, and an abort kills one", async () => {
    const box = await barista.run(image);
    const stop = new AbortController();
    const aborted = await box.spawn(["sleep", "1000"], stop);
    stop.abort();
    await expect(aborted.wait()).rejects.toMatchObject({ code: Code.Canceled });
    expect((await eventually(() => hasExited(box, aborted.id))).signal).toBe(9);

    const command = await box.spawn(["sleep", "1000"]);
    await box.pause({ diskOnly: true });
    await box.resume();
    await expect(command.wait()).rejects.toThrow(/booted or rolled back/);
    const other = await box.spawn(["sleep", "1000"]);
    await box.stop();
    await expect(other.wait()).rejects.toThrow(/it is STOPP/);
  });

  test("an attach that waits for a resume outlasts the node, and an abort says what it could not kill", async () => {
    const box = await barista.run(image);
    const stop = new AbortController();
    const command = await box.spawn("read word; echo $word", stop);
    await box.pause();
    stop.abort();
    await expect(command.wait()).rejects.toThrow(`command ${command.id} may run on`);

    const attaching = box.attach(command.id).catch((error) => error);
    // Calls on one connection arrive in order, so the attach is now waiting in the node.
    await barista.info();
    await barista.info();
    await node.restart("SIGKILL");
    await node.resume(box.id);
    const joined = await attaching;
    if (!can.memorySnapshot) return expect(joined.code).toBe(Code.NotFound);
    joined.stdin.write("alive\n");
    expect(await text(joined.stdout)).toBe("alive\n");
  });

  test("logs hold each line once, in every state, and a follower ends with the workload", async () => {
    const script = `n=0; trap 'echo bye; exit' TERM; while :; do echo $((n=n+1)); echo $n >/n; sleep 0.02; done`;
    const box = await barista.run(image, { command: script });
    const logs = () => text(box.logs());
    const grow = async (before: string) =>
      eventually(async () => (await logs()).length > before.length);
    await grow("");
    await node.restart("SIGKILL");
    const following = text(box.logs({ follow: true }));
    await grow(await logs());
    if (can.memorySnapshot) {
      const reached = await node.sh(box.id, "until grep . /n; do :; done");
      await box.pause();
      expect((await logs()).split("\n")).toContain(reached);
      await box.resume();
      await grow(await logs());
    }
    await box.stop();
    const first = await logs();
    const lines = first.trim().split("\n");
    expect(lines).toEqual([...lines.slice(1).map((_, at) => String(at + 1)), "bye"]);
    expect(await following).toBe(first);

    await box.start();
    await grow(first);
    expect((await logs()).slice(0, first.length + 2)).toBe(`${first}1\n`);
    await box.destroy();
    expect(await logs()).toBe("");
  });

  test("of a flood, logs keep the end and stay within their bound", async () => {
    const box = await barista.create(image, { command: `head -c ${20 * MIB} /dev/zero; echo end` });
    await box.start();
    await node.untilState(box.id, InstanceState.STOPPED);
    const logs = await text(box.logs());
    expect(logs.slice(-5)).toBe("\0end\n");
    expect(logs.length).toBeLessThan(11 * MIB);
    expect(logs.length).toBeGreaterThan(3 * MIB);
  });
});
