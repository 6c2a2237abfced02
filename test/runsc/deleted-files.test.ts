// A current gVisor saves deleted files of the disk. 20240729 cannot, and must then do no harm.

import { afterEach, describe, expect, test } from "vitest";
import { ErrorReason, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import { needsGuards } from "../../src/runtimes/runsc/legacy/guards.js";
import { Barista } from "../../src/sdk/index.js";
import { megabytes } from "../support/bulk.js";
import { eventually, key } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { runServer } from "../support/workload.js";

const node = await nodeForFile();
const isOld = needsGuards((await findRunsc()).release);
afterEach(() => node.destroyAll());

const AWAIT_RELEASE = ": >/tmp/held; until [ -e /tmp/release ]; do sleep 0.05; done";

/** Each script takes hold of its path, waits for /tmp/release, and then uses what it holds. */
const HOLDERS = [
  {
    what: "a deleted temporary file",
    path: "/root/scratch",
    script: `exec 3>/root/scratch 4</root/scratch; echo before >&3; rm /root/scratch
      ${AWAIT_RELEASE}; echo after >&3; cat <&4; ls /root`,
    prints: "before\nafter",
  },
  {
    what: "a replaced library",
    path: "/root/libc.so.6",
    // Looking up a user runs pages of the library that the process has not touched before.
    script: `cp $(find /lib* /usr/lib* -name libc.so.6 | head -1) /root; LD_LIBRARY_PATH=/root node -e '
      fs.writeFileSync("/root/next", "a newer library"); fs.renameSync("/root/next", "/root/libc.so.6");
      child_process.execSync("${AWAIT_RELEASE}");
      console.log(os.userInfo().homedir, fs.readFileSync("/root/libc.so.6", "utf8"))'`,
    prints: "/root a newer library",
  },
  {
    what: "a removed working folder",
    path: "/root/work",
    script: `mkdir /root/work; cd /root/work; rmdir /root/work
      ${AWAIT_RELEASE}; mkdir /root/work; touch new 2>&1; ls /root/work; cd -P ..; pwd`,
    prints: "touch: new: No such file or directory\n/root",
  },
];

async function hold(id, script) {
  await node.exec(id, ["tee", "/tmp/holder"], { stdin: script });
  await node.sh(id, "(sh /tmp/holder >/tmp/output; mv /tmp/output /tmp/printed) >/dev/null 2>&1 &");
  await eventually(async () => (await node.exec(id, ["test", "-e", "/tmp/held"])).code === 0);
}

const printed = (id) => node.sh(id, "until cat /tmp/printed; do sleep 0.05; done");

async function cycle(id) {
  await node.pause(id, { requireMemory: true });
  expect((await node.resume(id, { requireMemory: true })).degraded).toBe("");
}

describe.each(HOLDERS)("$what", ({ path, script, prints }) => {
  test("that is held briefly does not prevent a pause", async () => {
    const { id } = await runServer(node);
    await hold(id, script);
    await node.sh(id, "(sleep 1; : >/tmp/release) >/dev/null 2>&1 &");
    await cycle(id);
    expect(await printed(id)).toBe(prints);
  });

  const outcome = isOld ? "is named, and the instance runs on" : "is saved, and works afterwards";
  test(`that stays held ${outcome}`, async () => {
    const hooks = { postRestoreCmd: ["sh", "-c", "echo $BARISTA_CAUSE >/tmp/cause"] };
    const { id, ask } = await runServer(node, { hooks });
    const { secret } = await ask("state");
    await hold(id, script);

    if (isOld) {
      const { error } = await node.settle(node.api.pauseInstance({ instanceId: id, ...key() }));
      expect(error).toMatchObject({
        reason: ErrorReason.CAPABILITY_MISSING,
        message: expect.stringMatching(`holds "${path}".*20260330 or later.*barista setup`),
      });
    } else {
      // The second save is of a file that exists only in the first one's image.
      await cycle(id);
      await cycle(id);
    }
    expect((await node.get(id)).state).toBe(InstanceState.RUNNING);
    // Even a save that leaves the sandbox running resets its connections, the guest channel's too.
    expect(await node.sh(id, "cat /tmp/cause")).toBe(isOld ? "failed-pause" : "resume");
    expect(await ask("echo?127.0.0.1")).toBe(true);
    expect(await ask("turns")).toBeLessThan(100);

    await node.sh(id, ": >/tmp/release");
    expect(await printed(id)).toBe(prints);
    await cycle(id);
    expect((await ask("state")).secret).toBe(secret);
  });
});

test("deleted files in /tmp, /run and /dev/shm are saved with the memory", async () => {
  const id = await node.run(await busyboxImage());
  await hold(
    id,
    `for dir in /tmp /run /dev/shm; do echo $dir >$dir/file; done
    exec 3</tmp/file 4</run/file 5</dev/shm/file; rm /tmp/file /run/file /dev/shm/file
    ${AWAIT_RELEASE}; cat <&3; cat <&4; cat <&5`,
  );
  await cycle(id);
  await node.sh(id, ": >/tmp/release");
  expect(await printed(id)).toBe("/tmp\n/run\n/dev/shm");
});

test("replacing, moving over or removing what a process holds never prevents a pause", async () => {
  const id = await node.run(await busyboxImage());
  await hold(
    id,
    `cd /root; mkdir work; for name in written moved removed work/inner; do echo old $name >$name; done
    exec 3<written 4<moved 5<removed 6<work/inner; cp /bin/busybox sleep; ./sleep 999 & cd work
    ${AWAIT_RELEASE}; kill $!; for fd in 3 4 5 6; do cat <&$fd; done; cat /root/written /root/moved; ls -A /root`,
  );
  const barista = new Barista({ node: node.socket });
  const { files } = await barista.connect(id);
  await files.writeFile("/root/written", "new written\n");
  await files.writeFile("/root/sleep", "no longer a program");
  await files.writeFile("/root/other", "new moved\n");
  await files.move("/root/other", "/root/moved");
  await files.remove("/root/removed");
  await files.remove("/root/work", { recursive: true });
  barista.close();
  await cycle(id);

  await node.sh(id, ": >/tmp/release");
  expect((await printed(id)).split("\n")).toEqual([
    ...["old written", "old moved", "old removed", "old work/inner"],
    ...["new written", "new moved", "moved", "sleep", "written"],
  ]);
  // Their space comes back.
  await eventually(async () => (await node.sh(id, "ls /.barista-state/held 2>&- | wc -l")) === "0");
});

if (isOld) {
  test("a folder whose watch has ended does not prevent a pause", async () => {
    // The agent meets the event and the output together, which links their epoll entries for good.
    const script = `until [ -e /tmp/go ]; do sleep 0.02; done; agent=$(cat /tmp/agent)
      kill -STOP $agent; : >/root/watched/file; echo output; kill -CONT $agent; sleep 999`;
    const spec = { resources: { memMib: 128n }, process: { startCmd: ["sh", "-c", script] } };
    const id = await node.run(await busyboxImage(), spec);
    await node.sh(id, "mkdir -p /root/watched; echo $PPID >/tmp/agent");
    const ended = new AbortController();
    const watch = node.api.watchPath({ instanceId: id, path: "/root/watched" }, ended);
    const replies = watch[Symbol.asyncIterator]();
    await replies.next();
    await node.sh(id, ": >/tmp/go");
    await replies.next();
    ended.abort();
    await node.sh(id, "true");
    await cycle(id);
  });
}

if (!isOld) {
  test("a large deleted file of the disk is saved, one too large is named, and the instance runs on", async () => {
    const id = await node.run(await busyboxImage(), { resources: { memMib: 64n } });
    await hold(
      id,
      `cd /root; exec 3>file 4<file; ${megabytes(20)} >&3; md5sum <file; rm file
      ${AWAIT_RELEASE}; md5sum <&4; head -c 100000000 /dev/zero >&3; : >/tmp/grown; sleep 999`,
    );
    await cycle(id);
    await node.sh(id, ": >/tmp/release; until [ -e /tmp/grown ]; do sleep 0.1; done");
    const [before, after] = (await node.sh(id, "cat /tmp/output")).split("\n");
    expect(after).toBe(before);
    const { error } = await node.settle(node.api.pauseInstance({ instanceId: id, ...key() }));
    expect(error.message).toContain('114 MiB of deleted files, such as "file"');
    expect(await node.sh(id, "echo alive")).toBe("alive");
  });

  test("a deleted named pipe of the disk that is still open is named, and the instance runs on", async () => {
    const id = await node.run(await busyboxImage());
    await hold(id, `mkfifo /root/pipe; exec 3<>/root/pipe; rm /root/pipe; ${AWAIT_RELEASE}`);
    const { error } = await node.settle(node.api.pauseInstance({ instanceId: id, ...key() }));
    expect(error.message).toMatch(/^A process holds the named pipe "\/root\/pipe".*\/tmp/);
    await node.sh(id, ": >/tmp/release");
    await printed(id);
    await cycle(id);
  });
}
