import { randomBytes } from "node:crypto";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { lstat, readFile, stat, symlink, writeFile } from "node:fs/promises";
import { connect } from "node:http2";
import { join } from "node:path";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { describe, expect, onTestFinished, test } from "vitest";
import { TOKEN_HEADER } from "../../src/core/guest-layout.js";
import { readShortAnswer, shortRequest } from "../../src/core/short-duties.js";
import {
  GuestAgent,
  HookKind,
  RestoreDutiesDatagramSchema,
  RestoreDutiesResponseSchema,
} from "../../src/gen/barista/guest/v1alpha1/guest_pb.js";
import {
  clientOf,
  eventually,
  type Guest,
  processesOf,
  run,
  sh,
  startAgent,
  TOKEN,
  tempDir,
} from "./agent.js";

const { PRE_SNAPSHOT, POST_RESTORE } = HookKind;

async function watch(guest: Guest, from = 0n) {
  let output = "";
  let offset: bigint | undefined;
  for await (const message of guest.watchWorkload({ offset: from })) {
    offset ??= message.offset;
    output += Buffer.from(message.output);
    if (message.exit) return { offset, output, code: message.exit.code };
  }
  throw new Error("The stream ended without an exit.");
}

describe("the server", () => {
  test("refuses a token that is missing, wrong or cut short", async () => {
    const { port, read } = await startAgent();
    for (const token of [null, "", "x".repeat(TOKEN.length), TOKEN.slice(0, -1), `${TOKEN}0`]) {
      const stranger = clientOf(port, token);
      const refusal = { code: Code.Unauthenticated };
      await expect(stranger.health({})).rejects.toMatchObject(refusal);
      await expect(run(stranger, ["touch", "ran"])).rejects.toMatchObject(refusal);
    }
    await expect(read("ran")).rejects.toThrow("ENOENT");
  });

  test("answers malformed calls with a status, and serves on", async () => {
    const { guest, port } = await startAgent();
    const session = connect(`http://127.0.0.1:${port}`);
    onTestFinished(() => session.destroy());
    for (const [hex, code] of [
      ["", Code.InvalidArgument],
      ["00000000000000000000", Code.InvalidArgument],
      ["0000000009ff", Code.InvalidArgument],
      ["0000000001ff", Code.InvalidArgument],
      ["00ffffffff", Code.ResourceExhausted],
      ["0100000000", Code.Unimplemented],
    ] as const) {
      const path = `/${GuestAgent.typeName}/Health`;
      const call = session.request({ ":method": "POST", ":path": path, [TOKEN_HEADER]: TOKEN });
      const [trailers] = await once(call.end(Buffer.from(hex, "hex")).resume(), "trailers");
      expect(trailers["grpc-status"]).toBe(String(code));
    }
    const unknown = session.request({
      ":method": "POST",
      ":path": "/Other",
      [TOKEN_HEADER]: TOKEN,
    });
    expect((await once(unknown.end(), "response"))[0]["grpc-status"]).toBe(
      String(Code.Unimplemented),
    );
    expect((await guest.health({})).alive).toBe(true);
  });

  test("outlives the signals of a careless pkill", async () => {
    const { guest } = await startAgent();
    await run(guest, sh("kill -TERM $PPID; kill -INT $PPID; kill -HUP $PPID"));
    expect((await guest.health({})).alive).toBe(true);
  });
});

describe("the workload", () => {
  test("starts after the files and the working directory are made", async () => {
    const dir = await tempDir();
    await writeFile(join(dir, "target"), "kept");
    await symlink("target", join(dir, "link"));
    const { guest } = await startAgent({
      files: { [join(dir, "link")]: "one\n", [join(dir, "etc/new")]: "two\n" },
      workdir: join(dir, "a/b"),
      startCmd: sh("cat - ../../link ../../etc/new; pwd"),
    });
    expect((await watch(guest)).output).toBe(`one\ntwo\n${dir}/a/b\n`);
    expect((await lstat(join(dir, "link"))).isFile()).toBe(true);
    expect(await readFile(join(dir, "target"), "utf8")).toBe("kept");
    expect((await stat(join(dir, "etc/new"))).mode & 0o777).toBe(0o644);
  });

  test("has its output kept in order, and its exit, for any number of watches", async () => {
    const { guest } = await startAgent({ startCmd: sh("echo a; echo b >&2; echo c; exit 7") });
    expect(await watch(guest)).toEqual({ offset: 0n, output: "a\nb\nc\n", code: 7 });
    expect(await watch(guest, 3n)).toEqual({ offset: 3n, output: "\nc\n", code: 7 });
    expect(await watch(guest, 99n)).toEqual({ offset: 6n, output: "", code: 7 });
  });

  test("sends none of its output to a watch for the exit alone", async () => {
    const startCmd = sh("until [ -e go ]; do sleep 0.05; done; head -c 5000000 /dev/zero; exit 7");
    const { guest } = await startAgent({ startCmd });
    const first = guest.watchWorkload({ exitOnly: true })[Symbol.asyncIterator]().next();
    await run(guest, ["touch", "go"]);
    expect((await first).value).toMatchObject({ offset: 5_000_000n, exit: { code: 7 } });
  });

  test("never blocks unwatched, and loses its oldest output", async () => {
    const startCmd = sh("head -c 5000000 /dev/zero; echo end; echo > done");
    const { guest, read } = await startAgent({ startCmd });
    await eventually(() => read("done"));
    const { offset, output } = await watch(guest);
    expect(Number(offset) + output.length).toBe(5_000_004);
    expect(output.length).toBeGreaterThan(3 << 20);
    expect(output.length).toBeLessThanOrEqual(4 << 20);
  });

  test.for([
    [{ startCmd: ["nonesuch"] }, '"nonesuch": no such program', 127],
    [{ user: "nonesuch" }, 'no user "nonesuch"', 126],
  ] as [object, string, number][])(
    "that cannot start is named: %j",
    async ([init, cause, code]) => {
      const { guest } = await startAgent(init);
      expect((await guest.health({})).startError).toContain(cause);
      expect(await watch(guest)).toMatchObject({ output: expect.stringContaining(cause), code });
    },
  );

  test("alone gets SIGTERM from a stop, which waits only for the grace period", async () => {
    const startCmd = sh(
      "trap 'trap - TERM; echo > trapped' TERM; sleep 700 & echo > up; while :; do wait; done",
    );
    const { guest, read } = await startAgent({ startCmd });
    await eventually(() => read("up"));
    expect((await guest.stopWorkload({ graceMs: 500 })).exit).toBeUndefined();
    await eventually(() => read("trapped"));
    const { exit } = await guest.stopWorkload({ graceMs: 600_000 });
    expect(exit).toMatchObject({ code: 143, signal: 15 });
    expect(await processesOf(guest)).toContain("sleep 700");
  });
});

describe("health", () => {
  test("is ready without a probe", async () => {
    const { guest } = await startAgent();
    expect(await guest.health({})).toMatchObject({ ready: true, startError: "" });
  });

  test("gives the last verdict unless it is asked to probe", async () => {
    const { guest, dir } = await startAgent({ readyCmd: ["test", "-e", "up"] });
    expect(await guest.health({ runReadyCmd: true })).toMatchObject({
      ready: false,
      readyCmdExit: 1,
    });
    await writeFile(join(dir, "up"), "");
    expect((await guest.health({})).ready).toBe(false);
    expect((await guest.health({ runReadyCmd: true })).ready).toBe(true);
  });

  test("kills a probe that hangs, and callers share it", async () => {
    const { guest, read } = await startAgent({ readyCmd: sh("echo run >> runs; sleep 700") });
    const replies = await Promise.all([1, 2, 3].map(() => guest.health({ runReadyCmd: true })));
    expect(replies.map(({ readyCmdExit }) => readyCmdExit)).toEqual([137, 137, 137]);
    expect(await read("runs")).toBe("run\n");
  });
});

describe("a hook", () => {
  test("gets fresh values, and reports its exit and the tails of its output", async () => {
    const cmd = sh("head -c 3000000 /dev/zero; echo $CAUSE; echo oops >&2; exit 4");
    const { guest } = await startAgent({ postRestore: { cmd } });
    expect(await guest.runHook({ kind: POST_RESTORE, env: { CAUSE: "fork" } })).toMatchObject({
      ran: true,
      timedOut: false,
      exitCode: 4,
      stdoutTail: "fork\n".padStart(4096, "\0"),
      stderrTail: "oops\n",
    });
    expect((await guest.runHook({ kind: PRE_SNAPSHOT })).ran).toBe(false);
    await expect(guest.runHook({})).rejects.toMatchObject({ code: Code.InvalidArgument });
  });

  test("that times out loses its whole tree and keeps its output", async () => {
    const cmd = sh("echo begun; sleep 701 & sleep 702");
    const { guest } = await startAgent({ preSnapshot: { cmd, timeoutMs: 600_000 } });
    const result = await guest.runHook({ kind: PRE_SNAPSHOT, timeoutMs: 1000 });
    expect(result).toMatchObject({ timedOut: true, exitCode: 137, stdoutTail: "begun\n" });
    await eventually(async () => expect(await processesOf(guest)).not.toContain("sleep 70"));
  });

  test("is not timed out by a time in which the agent did not run", async () => {
    const cmd = sh("sleep 0.1; kill -STOP $PPID; sleep 6; kill -CONT $PPID; sleep 0.1");
    const { guest } = await startAgent({ preSnapshot: { cmd, timeoutMs: 5000 } });
    expect(await guest.runHook({ kind: PRE_SNAPSHOT })).toMatchObject({ timedOut: false });
  });

  test("runs once for each run id, and after the one before it", async () => {
    const { guest, read } = await startAgent({
      preSnapshot: { cmd: sh("echo begun > up; sleep 0.5; echo pre >> log; echo $$") },
      postRestore: { cmd: sh("echo post >> log") },
    });
    const first = guest.runHook({ kind: PRE_SNAPSHOT, runId: "1" });
    await eventually(() => read("up"));
    await guest.runHook({ kind: POST_RESTORE, runId: "1" });
    expect(await guest.runHook({ kind: PRE_SNAPSHOT, runId: "1" })).toEqual(await first);
    await guest.runHook({ kind: PRE_SNAPSHOT, runId: "2" });
    expect(await read("log")).toBe("pre\npost\npre\n");
  });
});

describe("the restore duties", () => {
  test("are done for a datagram that has the token, and for no other", async () => {
    const { port } = await startAgent();
    const socket = createSocket("udp4");
    onTestFinished(() => void socket.close());
    const send = (token, bytes) => {
      const request = { entropy: randomBytes(bytes) };
      const datagram = create(RestoreDutiesDatagramSchema, { token, request });
      socket.send(toBinary(RestoreDutiesDatagramSchema, datagram), port, "127.0.0.1");
    };
    socket.send(Buffer.alloc(64, 0xff), port, "127.0.0.1");
    send("", 8);
    send(TOKEN.replace("0", "1"), 16);
    send(TOKEN, 24);
    const [answer] = await once(socket, "message");
    expect(fromBinary(RestoreDutiesResponseSchema, answer).entropyBytesMixed).toBe(24);
  });

  test("are done from the short form only with the token, and that form is a field that others skip", async () => {
    const { port } = await startAgent();
    const socket = createSocket("udp4");
    onTestFinished(() => void socket.close());
    const time = timestampFromMs(Date.now() - 3_600_000);
    const short = (token) => shortRequest(token, randomBytes(32), time);
    const request = { entropy: randomBytes(24) };
    const full = toBinary(
      RestoreDutiesDatagramSchema,
      create(RestoreDutiesDatagramSchema, { token: TOKEN, request }),
    );
    const ask = async (...parts) => {
      socket.send(Buffer.concat(parts), port, "127.0.0.1");
      return (await once(socket, "message"))[0];
    };

    const report = readShortAnswer(await ask(short(TOKEN), full), time);
    expect(report).toMatchObject({
      entropyBytesMixed: 32,
      clockStepped: false,
      workloadHeld: false,
    });
    expect(report.clockDriftMs).toBeGreaterThanOrEqual(3_600_000n);
    for (const token of ["", TOKEN.replace("0", "1"), TOKEN.slice(0, -1), `${TOKEN}0`]) {
      const answer = await ask(short(token), full);
      expect(readShortAnswer(answer, time)).toBeUndefined();
      expect(fromBinary(RestoreDutiesResponseSchema, answer).entropyBytesMixed).toBe(24);
    }
  });

  // These agents are unprivileged, so that no fault in them can step this machine's clock.
  const unprivileged = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
  const entropy = Buffer.alloc(32, 7);

  test("only mix and measure when the entropy and the clock are the host's", async () => {
    const { guest } = await startAgent({}, unprivileged);
    const hostTime = timestampFromMs(Date.now() - 3_600_000);
    const report = await guest.runRestoreDuties({ entropy, hostTime });
    expect(report).toMatchObject({ entropyBytesMixed: 32, clockStepped: false, degraded: "" });
    expect(report.clockDriftMs).toBeGreaterThanOrEqual(3_600_000n);
    await expect(guest.runRestoreDuties({})).rejects.toMatchObject({ code: Code.InvalidArgument });
  });

  test("otherwise report each step that is not permitted", async () => {
    const { guest } = await startAgent({ hostEntropyAndClock: false }, unprivileged);
    expect(
      await guest.runRestoreDuties({ entropy, hostTime: timestampFromMs(Date.now()) }),
    ).toMatchObject({
      entropyBytesMixed: 32,
      entropyCredited: false,
      clockStepped: false,
      degraded: expect.stringMatching(/not credited.*not reseeded.*not stepped.*not permitted/),
    });
    expect((await guest.runRestoreDuties({ entropy })).degraded).not.toContain("clock");
  });
});
