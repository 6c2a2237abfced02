import { createHash, randomBytes } from "node:crypto";
import { createReadStream } from "node:fs";
import { chmod, mkdir, mkdtemp, readdir, readFile, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { Barista, Code, InstanceState } from "../../src/sdk/index.js";
import { eventually } from "../support/driver.js";
import { LARGE_MIB } from "../support/extent.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { CLI } from "../support/node.js";
import { cliFor, Launched, launch } from "./cli.js";

const node = await nodeForFile();
const { env, attempt, barista, json } = cliFor(node.socket);
const box = await new Barista({ node: node.socket }).run(await busyboxImage(), { name: "box" });
const newFolder = () => mkdtemp(join(node.dir, "files-"));
const modeOf = async (path: string) => (await stat(path)).mode & 0o7777;

test("a file goes in and comes out unchanged, with its mode and under its own name", async () => {
  const [from, to] = [await newFolder(), await newFolder()];
  const name = "a b:$(c)'é.bin";
  const content = randomBytes(3 << 20);
  await writeFile(join(from, name), content);
  await chmod(join(from, name), 0o750);

  expect(await json("cp", join(from, name), "box:/root")).toEqual({
    instance_id: box.id,
    path: `/root/${name}`,
    bytes: content.length,
    skipped: [],
  });
  expect((await box.files.stat(`/root/${name}`)).mode).toBe(0o750);
  expect(await attempt("cp", `box:/root/${name}`, to)).toEqual({ code: 0, stdout: "", stderr: "" });
  expect(content.equals(await readFile(join(to, name)))).toBe(true);
  expect(await modeOf(join(to, name))).toBe(0o750);
});

test("a download keeps the old file's mode and never sets setuid", async () => {
  const dir = await newFolder();
  await box.files.writeFile("/setuid", "", { mode: 0o4755 });
  await writeFile(join(dir, "secret"), "old", { mode: 0o600 });
  await barista("cp", "box:/setuid", join(dir, "secret"));
  await barista("cp", "box:/setuid", `${dir}/`);
  expect(await readFile(join(dir, "secret"), "utf8")).toBe("");
  expect([await modeOf(join(dir, "secret")), await modeOf(join(dir, "setuid"))]).toEqual([
    0o600, 0o755,
  ]);
});

test("a folder goes in and comes out the same, with odd names, symlinks and many files", async () => {
  const [from, to] = [await newFolder(), await newFolder()];
  const sh = (cwd: string, line: string) => run("sh", ["-ec", `cd "$0"; ${line}`, cwd]);
  await sh(
    from,
    `mkdir -p tree/empty tree/many tree/locked/deep; cd tree; chmod 750 .
     for n in $(seq 300); do echo $n > many/$n; done
     echo run > locked/deep/tool; chmod 711 locked/deep/tool; chmod 500 locked; : > none; chmod 0 none
     ln -s many/1 near; ln -s /nowhere far; ln -s .. up`,
  );
  for (const name of ["-a b:$(c)'*\\\n☕", "\uFEFFmark", "..."]) {
    await writeFile(join(from, "tree", name), name);
  }
  const survey = `cd tree; find . -exec busybox stat -c '%A %n' {} + | LC_ALL=C sort | md5sum
    find . -type f -exec busybox md5sum {} + | LC_ALL=C sort | md5sum; for l in near far up; do readlink $l; done`;
  const expected = await sh(from, survey);

  const sent = await json("cp", join(from, "tree"), "box:/root");
  expect(await node.sh("box", `cd /root; ${survey}`)).toBe(expected.trim());
  const fetched = await json("cp", "box:/root/tree/", to);
  expect(await sh(to, survey)).toBe(expected);
  expect([sent.path, fetched.path]).toEqual(["/root/tree", join(to, "tree")]);
  expect([sent.bytes, fetched.bytes]).toEqual([1122, 1122]);
});

test("a folder becomes a new destination, and DIR/. merges into an old one", async () => {
  const dir = await newFolder();
  await node.sh(
    "box",
    "mkdir /a /b; echo a >/a/a; ln -s a /a/l; echo b >/b/b; ln -s b /b/l; mkfifo /b/p",
  );
  await barista("cp", "box:/a", join(dir, "new"));
  expect((await json("cp", "box:/b/.", join(dir, "new"))).skipped).toEqual(["/b/./p"]);
  expect((await readdir(join(dir, "new"))).sort()).toEqual(["a", "b", "l"]);

  await run("mkfifo", [join(dir, "new/p")]);
  const { stderr } = await attempt("cp", join(dir, "new"), "box:/c");
  expect(stderr).toContain('new/p", which is a pipe');
  await barista("cp", `${dir}/new/.`, "box:/a");
  expect(await node.sh("box", "echo /a/* /c/*; cat /a/l")).toBe("/a/a /a/b /a/l /c/a /c/b /c/l\nb");
});

test("a name that is not UTF-8 fails a copy, after all else is copied", async () => {
  const dir = await newFolder();
  const failure = { code: 1, stderr: expect.stringMatching(/All was copied but ".*caf\uFFFD"/) };
  await node.sh("box", "mkdir /latin; cd /latin; touch $(printf 'caf\\351') plain");
  expect(await attempt("cp", "box:/latin/.", dir)).toMatchObject(failure);
  expect(await readdir(dir)).toEqual(["plain"]);
  await writeFile(Buffer.from(`${dir}/caf\xe9`, "latin1"), "");
  expect(await attempt("cp", dir, "box:/latin2")).toMatchObject(failure);
  expect(await node.sh("box", "ls /latin2")).toBe("plain");
});

test(`${LARGE_MIB} MiB go in and come out with the same hash`, async () => {
  const id = await node.run(await busyboxImage(), { resources: { diskMib: 1200n } });
  onTestFinished(async () => void (await node.destroy(id)));
  const pipe = join(await newFolder(), "pipe");
  await run("mkfifo", [pipe]);
  const [sent, fetched] = [createHash("sha1"), createHash("sha1")];
  const noise = randomBytes(2 << 20);
  function* mebibytes() {
    for (let n = 0; n < LARGE_MIB; n++) {
      const block = noise.subarray(n, n + (1 << 20));
      sent.update(block);
      yield block;
    }
  }
  const [up] = await Promise.all([json("cp", pipe, `${id}:/large`), writeFile(pipe, mebibytes())]);
  const [down] = await Promise.all([
    json("cp", `${id}:/large`, pipe),
    createReadStream(pipe).forEach((chunk) => void fetched.update(chunk)),
  ]);
  expect([up.bytes, down.bytes]).toEqual([LARGE_MIB << 20, LARGE_MIB << 20]);
  expect(fetched.digest("hex")).toBe(sent.digest("hex"));
});

test("pipes serve as the local side", async () => {
  const line =
    'echo piped | "$0" "$1" cp /dev/stdin box:piped && "$0" "$1" cp box:piped /dev/stdout | cat';
  const outcome = await new Launched(["sh", "-c", line, process.execPath, CLI], { env }).finish();
  expect(outcome).toEqual({ code: 0, stdout: "piped\n", stderr: "" });
});

test("a folder onto a file, or a missing path, is refused by name, and nothing is written", async () => {
  const dir = await newFolder();
  await mkdir(join(dir, "folder"));
  for (const [from, to, advice] of [
    [join(dir, "folder"), "box:/etc/passwd", 'passwd" is not a folder'],
    ["box:/etc", "/dev/null", 'null" is not a folder'],
    [join(dir, "absent"), "box:/root", 'absent": no such file'],
    ["box:/absent", dir, 'has no "/absent"'],
    [CLI, "box:/absent/", 'no folder "/absent/"'],
    ["box:/etc/passwd", join(dir, "absent/file"), 'absent/file": no such file'],
  ] as const) {
    const { code, stderr } = await attempt("cp", from, to);
    expect([code, stderr]).toEqual([1, expect.stringContaining(advice)]);
  }
  expect(await readdir(dir)).toEqual(["folder"]);
});

test("a download that Ctrl-C or the instance's end breaks off leaves the old file whole", async () => {
  const id = await node.run(await busyboxImage());
  await node.sh(id, "truncate -s 8G /large");
  const dir = await newFolder();
  await writeFile(join(dir, "large"), "old");
  const breakOff = async (how: (copy: Launched) => unknown) => {
    const copy = launch(["cp", `${id}:/large`, dir], { env });
    onTestFinished(() => void copy.child.kill());
    await eventually(async () => (await readdir(dir)).length > 1);
    await how(copy);
    const { code } = await copy.finish();
    expect(await readdir(dir)).toEqual(["large"]);
    expect(await readFile(join(dir, "large"), "utf8")).toBe("old");
    return code;
  };
  expect(await breakOff(({ child }) => child.kill("SIGINT"))).toBe(130);
  expect(await breakOff(() => node.stop(id, 0))).toBe(1);
});

test("files are rescued from a stopped instance, and a start meanwhile runs the real workload", async () => {
  const command = "echo boot >>/boots; sleep 1000";
  await using stopped = await new Barista({ node: node.socket }).run(await busyboxImage(), {
    command,
    readyCmd: "test -s /boots",
  });
  await node.sh(stopped.id, "mkdir /work; echo saved >/work/file; truncate -s 8G /large");
  await node.sh(stopped.id, "echo edited >/etc/hostname");
  await stopped.stop({ graceSeconds: 0 });
  const dir = await newFolder();
  await barista("cp", `${stopped.id}:/work`, dir);
  expect(await readFile(join(dir, "work/file"), "utf8")).toBe("saved\n");
  expect(String(await stopped.files.readFile("/boots"))).toBe("boot\n");
  expect(String(await stopped.files.readFile("/etc/hostname"))).toBe("edited\n");
  await expect(stopped.files.upload(dir, "/work")).rejects.toMatchObject({
    state: InstanceState.STOPPED,
  });

  const copy = launch(["cp", `${stopped.id}:/large`, dir], { env });
  onTestFinished(() => void copy.child.kill());
  await eventually(async () => (await readdir(dir)).length > 1);
  await stopped.start();
  expect((await copy.finish()).code).toBe(1);
  await eventually(async () => (await node.sh(stopped.id, "cat /boots")) === "boot\nboot");
});

test("the SDK copies a folder both ways, and adds no handler for the program's signals", async () => {
  const [from, to] = [await newFolder(), await newFolder()];
  await mkdir(join(from, "deep"));
  await writeFile(join(from, "deep/file"), "four");
  const handlers = process.listenerCount("SIGINT");
  expect(await box.files.upload(from, "/sdk")).toEqual({ path: "/sdk", bytes: 4, skipped: [] });
  expect(await box.files.download("/sdk/.", to)).toEqual({ path: to, bytes: 4, skipped: [] });
  expect(await readFile(join(to, "deep/file"), "utf8")).toBe("four");
  expect(process.listenerCount("SIGINT")).toBe(handlers);
});

test("the SDK writes text, reads a part of a file, and tells a missing one", async () => {
  expect(await box.files.writeFile("/text", "héllo")).toBe(6);
  expect(String(await box.files.readFile("/text", { offset: 1, limit: 2 }))).toBe("é");
  expect(await box.files.stat("/text")).toMatchObject({ exists: true, sizeBytes: 6n, mode: 0o644 });
  expect((await box.files.stat("/absent")).exists).toBe(false);
  await expect(box.files.readFile("/absent")).rejects.toMatchObject({ code: Code.NotFound });
  const refused = box.files.writeFile("/absent/file", Buffer.alloc(32 << 20));
  await expect(refused).rejects.toMatchObject({ code: Code.NotFound });
});

test("an upload whose source fails or is cancelled leaves the old file whole", async () => {
  await node.sh("box", "mkdir /kept; echo old >/kept/file");
  const files = async () => (await node.sh("box", "ls -A /kept")).split("\n").length;
  async function* half(then: () => Promise<unknown>) {
    yield "half";
    await eventually(async () => (await files()) > 1);
    await then();
  }
  const torn = half(() => Promise.reject(new Error("The tape tore.")));
  await expect(box.files.writeFile("/kept/file", torn)).rejects.toThrow("The tape tore.");
  await eventually(async () => (await files()) === 1);

  const cancel = new AbortController();
  const cancelled = box.files.writeFile(
    "/kept/file",
    half(async () => cancel.abort()),
    cancel,
  );
  await expect(cancelled).rejects.toMatchObject({ code: Code.Canceled });
  const absent = createReadStream(join(node.dir, "absent"));
  await expect(box.files.writeFile("/kept/file", absent)).rejects.toThrow(/cannot be read.*ENOENT/);
  await eventually(async () => (await files()) === 1);
  expect(await node.sh("box", "cat /kept/file")).toBe("old");
});
