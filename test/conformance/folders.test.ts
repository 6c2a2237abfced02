import { Code } from "@connectrpc/connect";
import { expect, onTestFinished, test } from "vitest";
import { PathType } from "../../src/gen/barista/node/v1alpha1/folders_pb.js";
import { PathChangeKind } from "../../src/gen/barista/types/v1alpha1/types_pb.js";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import { needsGuards } from "../../src/runtimes/runsc/legacy/guards.js";
import { Barista, ErrorReason } from "../../src/sdk/index.js";
import { eventually } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();

onEachRuntime(async ({ node, runtime }) => {
  const id = await node.run(image, { process: { user: "app", workdir: "/home/app" } });
  const { files } = await new Barista({ node: node.socket }).connect(id);
  const sh = (line: string) => node.sh(id, line);
  const codeOf = (call: Promise<unknown>) =>
    call.then(
      () => "accepted",
      ({ code }) => Code[code],
    );

  async function list(path: string, depth?: number) {
    const entries = [];
    for await (const entry of files.list(path, { depth })) entries.push(entry);
    return entries;
  }
  const paths = async (path: string, depth?: number) =>
    (await list(path, depth)).map((entry) => entry.path).sort();

  /** `upTo` gives the changes as text, from the last one that was read up to the one named. */
  async function watch(path: string, recursive = false) {
    const watching = await files.watch(path, { recursive });
    onTestFinished(watching.close);
    const changes = watching[Symbol.asyncIterator]();
    async function upTo(last: string) {
      const seen: string[] = [];
      while (seen.at(-1) !== last) {
        const { kind, path, isDir } = (await changes.next()).value;
        seen.push(`${PathChangeKind[kind]} ${path}${isDir ? "/" : ""}`);
      }
      return [...new Set(seen)];
    }
    return { upTo, changes, close: watching.close };
  }

  test("a listing describes each entry, to the depth asked for, and follows no symlink", async () => {
    await sh(`mkdir -p l/a/b; cd l; touch a/b/c; ln -s a link; mkfifo pipe; printf 12345 >file
      chmod 4750 file; touch -d '2020-01-01 00:00:00' file; ln -s l ../way`);
    await node.exec(id, ["chown", "0:77", "l/pipe"], { user: "root" });
    const top = ["l/a", "l/file", "l/link", "l/pipe"];
    expect(await paths("l/")).toEqual(top);
    expect(await paths("l", 2)).toEqual([...top, "l/a/b"].sort());
    expect(await paths("l", Infinity)).toEqual([...top, "l/a/b", "l/a/b/c"].sort());
    expect(await paths("/")).toContain("/home");
    const entries = Object.fromEntries((await list("way")).map((entry) => [entry.path, entry]));
    expect(entries).toMatchObject({
      "way/a": { type: PathType.DIRECTORY, uid: 1000, gid: 1000, owner: "app", group: "app" },
      "way/file": {
        type: PathType.FILE,
        sizeBytes: 5n,
        mode: 0o4750,
        modifiedAt: { seconds: 1_577_836_800n },
      },
      "way/link": { type: PathType.SYMLINK, symlinkTarget: "a" },
      "way/pipe": { type: PathType.OTHER, owner: "root", group: "77" },
    });
    expect(await files.describe("way/link")).toEqual(entries["way/link"]);
  });

  test("folders and symlinks are the workload's, and are moved and removed as themselves", async () => {
    expect(await files.mkdir("m/a/b/", { parents: true, mode: 0o1777 })).toBe(true);
    expect(await files.mkdir("m/a", { mode: 0o700 })).toBe(false);
    await files.symlink("nowhere", "m/link");
    await files.symlink("a", "m/link", { replace: true });
    expect(await sh("stat -c '%u:%g %a' m m/a m/a/b m/link")).toBe(
      "1000:1000 755\n1000:1000 755\n1000:1000 1777\n1000:1000 777",
    );
    await files.move("m/link", "m/moved");
    expect(await sh("readlink m/moved")).toBe("a");
    expect(await files.remove("m/moved/", { recursive: true })).toBe(true);
    expect(await files.remove("m/moved")).toBe(false);
    await files.move("m/a", "m/z");
    expect(await paths("m", Infinity)).toEqual(["m/z", "m/z/b"]);
  });

  test("a call that cannot be carried out is refused, and changes nothing", async () => {
    await sh("mkdir -p r/full; touch r/file r/full/kept");
    const refused = {
      NotFound: [
        list("r/no"),
        files.describe("r/no"),
        files.mkdir("r/no/new"),
        files.move("r/no", "r/new"),
        files.watch("r/no"),
      ],
      FailedPrecondition: [
        list("r/file"),
        files.watch("r/file"),
        files.mkdir("r/file"),
        files.remove("r/full"),
        files.symlink("x", "r/file"),
        files.symlink("x", "r/full", { replace: true }),
        files.move("r/file", "r/full"),
        files.move("r/file", "/dev/shm/file"),
      ],
      InvalidArgument: [
        ...["", "/", "r/.", "r/full/../"].map((path) => files.remove(path, { recursive: true })),
        files.symlink("", "r/file", { replace: true }),
        list("r", -1),
      ],
    };
    const outcomes = Object.entries(refused).map(async ([code, calls]) =>
      expect(await Promise.all(calls.map(codeOf))).toEqual(calls.map(() => code)),
    );
    await Promise.all(outcomes);
    expect(await paths("r", 2)).toEqual(["r/file", "r/full", "r/full/kept"]);
  });

  test("a large tree is listed and removed, odd names too, with no new thread in the agent", async () => {
    const threads = () => sh("ls /proc/$PPID/task | wc -l");
    const before = await threads();
    await sh(`mkdir -p /dev/shm/big/sub spared; touch spared/file; cd /dev/shm/big
      ln -s /home/app/spared way; touch $(printf 'caf\\351'); cd sub; for n in $(seq 2100); do : >$n; done`);
    const entries = await list("/dev/shm/big", Infinity);
    expect(new Set(entries.map(({ path }) => path)).size).toBe(2103);
    expect(entries.filter(({ garbled }) => garbled)).toMatchObject([
      { path: "/dev/shm/big/caf\uFFFD" },
    ]);
    expect(await files.remove("/dev/shm/big", { recursive: true })).toBe(true);
    expect(await sh("ls /dev/shm spared")).toBe("/dev/shm:\n\nspared:\nfile");
    (await watch("/etc", true)).close();
    expect(await threads()).toBe(before);
  });

  test("a watch reports each kind of change, an upload as a write, and its folder's end", async () => {
    await sh("mkdir -p w/sub");
    const { upTo } = await watch("w");
    await sh("cd w; echo >sub/unseen; echo >a; chmod 600 a; mv a b; rm b; mkdir d");
    expect(await upTo("CREATED w/d/")).toEqual([
      ...["CREATED w/a", "WRITTEN w/a", "ATTRIBUTES w/a", "MOVED_FROM w/a", "MOVED_TO w/b"],
      ...["REMOVED w/b", "CREATED w/d/"],
    ]);
    await files.writeFile("w/up", "new");
    expect(await upTo("WRITTEN w/up")).toEqual(["CREATED w/up", "WRITTEN w/up"]);
    await files.writeFile("w/up", "again");
    expect(await upTo("WRITTEN w/up")).toEqual(["WRITTEN w/up"]);
    await sh("rm -r w");
    expect(await codeOf(upTo("never"))).toBe("NotFound");
  });

  test("a recursive watch follows folders that are old, new and moved, and lets go when closed", async () => {
    await sh("mkdir -p t/old/deep");
    const { upTo, changes, close } = await watch("t", true);
    await sh("echo >t/old/deep/a; mkdir -p t/new/deep; echo >t/new/deep/b");
    expect(await upTo("CREATED t/new/deep/b")).toContain("WRITTEN t/old/deep/a");
    await sh("mv t/new t/moved; mv t/old gone");
    await upTo("MOVED_FROM t/old/");
    await sh("rm gone/deep/a t/moved/deep/b");
    expect(await upTo("REMOVED t/moved/deep/b")).toEqual(["REMOVED t/moved/deep/b"]);

    const count = ["sh", "-c", "ls -l /proc/$PPID/fd | grep -c inotify"];
    const held = async () => (await node.exec(id, count, { user: "root" })).stdout.trim();
    // Only the old gVisor lets a command see the agent's descriptors.
    const seesThem = runtime === "runsc" && needsGuards((await findRunsc()).release);
    if (seesThem) await eventually(async () => (await held()) === "1");
    close();
    expect((await changes.next()).done).toBe(true);
    if (seesThem) await eventually(async () => (await held()) === "0");
  });

  test("a watch that is not read reports an overflow, and carries on", async () => {
    // Long paths soon fill the buffers on the way, and long names the guest's queue.
    const long = "n".repeat(250);
    const deep = `/dev/shm/o${`/${long}`.repeat(14)}`;
    await files.mkdir(deep, { parents: true });
    const { upTo } = await watch("/dev/shm/o", true);
    await sh(`cd ${deep}; exec 3>a${long} 4>b${long}
      for n in $(seq 3000); do echo >&3; echo >&4; done; mkdir /dev/shm/o/late`);
    await upTo("OVERFLOW /dev/shm/o");
    await sh("touch /dev/shm/o/late/file");
    await upTo("CREATED /dev/shm/o/late/file");
  });

  test("a watch does not hold off a TTL, and ends with an error when that comes", async () => {
    const { upTo } = await watch("/tmp");
    const ended = upTo("never").catch((error) => error);
    await node.update(id, { ttlSeconds: 1n });
    expect(await ended).toMatchObject({ reason: ErrorReason.GUEST_UNREACHABLE });
  });
});
