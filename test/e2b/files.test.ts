import { createHash, randomBytes } from "node:crypto";
import { Sandbox } from "e2b";
import { beforeAll, expect, test } from "vitest";
import { eventually } from "../support/driver.js";
import { e2bNode, failure, sh } from "./support.js";

const { visit } = await e2bNode();
let sandbox: Sandbox;
let files: Sandbox["files"];
beforeAll(async () => {
  sandbox = await Sandbox.create({ timeoutMs: 3_600_000 });
  ({ files } = sandbox);
});

const formWith = (content: string, name: string) => {
  const form = new FormData();
  form.append("file", new Blob([content]), name);
  return form;
};

test("a file is written in each of the SDK's ways, and read in each of its formats", async () => {
  expect(await files.write("new/a.txt", "é")).toEqual({
    name: "a.txt",
    type: "file",
    path: "/root/new/a.txt",
  });
  expect(await files.read("~/new/a.txt")).toBe("é");

  const data = randomBytes(100_000);
  for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
    await files.remove("/b");
    await files.write("/b", new Blob([data]), options);
    expect(data.equals(await files.read("/b", { format: "bytes", gzip: true }))).toBe(true);
  }
  expect((await files.read("/b", { format: "blob" })).size).toBe(data.length);
  await files.write("/b", "");
  expect(await files.read("/b")).toBe("");
  expect(await files.read("/b", { format: "bytes" })).toHaveLength(0);
});

test("a large file streams both ways", async () => {
  const [sent, received] = [createHash("sha1"), createHash("sha1")];
  async function* chunks() {
    for (let count = 0; count < 20; count++) {
      const chunk = randomBytes(1 << 20);
      sent.update(chunk);
      yield chunk;
    }
  }
  await files.write("/large", chunks());
  for await (const chunk of await files.read("/large", { format: "stream" }))
    received.update(chunk);
  expect(received.digest("hex")).toBe(sent.digest("hex"));
});

test("several files are written at once, whatever their names", async () => {
  const names = [
    "plain",
    "é 日本",
    'quo"te',
    "back\\slash",
    "50%41+&?#;",
    "$(id)",
    "-rf",
    "new\nline",
  ];
  const entries = names.map((name) => ({ path: `/many/${name}`, data: name }));
  expect((await files.write(entries)).map(({ name }) => name)).toEqual(names);
  expect((await files.list("/many")).map(({ name }) => name)).toEqual(names.toSorted());
  for (const { path, data } of entries) expect(await files.read(path)).toBe(data);
});

test("an upload that breaks off or is malformed leaves the old file", async () => {
  await files.write("/whole/file", "old");
  async function* broken() {
    yield Buffer.from("half");
    await eventually(async () => (await files.list("/whole")).length === 2);
    throw new Error("The source broke.");
  }
  await expect(files.write("/whole/file", broken())).rejects.toThrow();
  await eventually(async () => (await files.list("/whole")).length === 1);

  const cutForm = '--x\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nhalf';
  const form = { "content-type": "multipart/form-data; boundary=x" };
  for (const [headers, body] of [
    [form, cutForm],
    [form, "nonsense"],
    [{ "content-type": "multipart/form-data" }, cutForm],
    [{ "content-encoding": "gzip" }, "nonsense"],
    [{ "content-encoding": "br" }, "nonsense"],
  ] as const) {
    const response = await fetch(await sandbox.uploadUrl("/whole/file"), {
      method: "POST",
      headers,
      body,
    });
    expect(await response.json(), JSON.stringify(headers)).toMatchObject({ code: 400 });
  }
  expect(await files.read("/whole/file")).toBe("old");
});

test("what is made belongs to the call's user, and starts at that user's home", async () => {
  const app = { user: "app" };
  await files.write("deep/er/file", "12345", app);
  expect(await files.makeDir("made/too", app)).toBe(true);
  expect(await files.makeDir("made/too", app)).toBe(false);
  expect(await sh(sandbox, "find . -mindepth 1 -user app | wc -l", app)).toBe("5");
  expect(await files.getInfo("deep/er/file", app)).toMatchObject({
    name: "file",
    path: "/home/app/deep/er/file",
    type: "file",
    size: 5,
    mode: 0o644,
    permissions: "-rw-r--r--",
    owner: "app",
    group: "app",
    modifiedTime: expect.any(Date),
  });
  expect(await failure(files.write("/x", "", { user: "nobody" }))).toMatch(
    /^InvalidArgumentError.*no user "nobody"/,
  );
});

test("a file's metadata is kept until the file is written again", async () => {
  const metadata = { origin: "a test" };
  expect(await files.write("/tmp/described", "", { metadata })).toMatchObject({ metadata });
  expect((await files.getInfo("/tmp/described")).metadata).toEqual(metadata);
  await files.write("/tmp/described", "");
  expect((await files.getInfo("/tmp/described")).metadata).toBeUndefined();
});

test("folders are listed, renamed and removed", async () => {
  await sh(sandbox, "mkdir -p /tmp/tree/sub && cd /tmp/tree && touch sub/leaf && ln -s sub link");
  const list = async (path: string, depth?: number) =>
    (await files.list(path, { depth })).map((it) => `${it.type} ${it.path}`);
  expect(await list("/tmp/tree")).toEqual(["symlink /tmp/tree/link", "dir /tmp/tree/sub"]);
  expect((await files.getInfo("/tmp/tree/link")).symlinkTarget).toBe("/tmp/tree/sub");

  // The first of these moves is to another file system.
  expect(await files.rename("/tmp/tree", "/moved/tree")).toMatchObject({
    type: "dir",
    path: "/moved/tree",
  });
  await files.rename("/moved/tree/sub/leaf", "/moved/tree/sub/twig");
  expect(await files.exists("/tmp/tree")).toBe(false);
  expect(await list("/moved/tree", 2)).toContain("file /moved/tree/sub/twig");
  expect(await failure(files.rename("/moved/tree/sub", "/etc"))).toMatch(/not empty/);

  expect(await files.exists("/moved")).toBe(true);
  await files.remove("/moved");
  await files.remove("/moved");
  expect(await files.exists("/moved")).toBe(false);
});

test("a wrong path fails with the error that the SDK has for it", async () => {
  for (const call of [
    () => files.read("/none"),
    () => files.getInfo("/none"),
    () => files.list("/none"),
    () => files.rename("/none", "/other/none"),
    () => files.watchDir("/none", () => {}),
  ]) {
    expect(await failure(call())).toMatch(/^FileNotFoundError.*\/none/);
  }
  expect(await files.exists("/other")).toBe(false);
  expect(await failure(files.read("/etc"))).toMatch(/^InvalidArgumentError.*is a folder/);
  const large = new Blob([Buffer.alloc(8 << 20)]);
  expect(await failure(files.write("/etc", large))).toMatch(/^InvalidArgumentError.*is a folder/);
  expect(await failure(files.remove(""))).toMatch(/^InvalidArgumentError.*Name the path/);
  expect(await failure(files.makeDir("/etc/passwd"))).toMatch(/already exists/);
  expect(await failure(files.watchDir("/etc/passwd", () => {}))).toMatch(/not a folder/);
});

test("a watch reports each kind of change, until it is stopped or its folder is gone", async () => {
  await files.makeDir("/watched/sub");
  const [flat, deep, exits] = [[], [], []];
  const watch = (seen: string[], options = {}) =>
    files.watchDir(
      "/watched",
      ({ type, name, entry }) => void seen.push(`${type} ${name}${entry ? ` ${entry.size}` : ""}`),
      { ...options, onExit: (error) => void exits.push(error?.name) },
    );
  await watch(flat);
  const deeply = await watch(deep, { recursive: true, includeEntry: true });

  await files.write("/watched/sub/inner", "123");
  await eventually(() => deep.length >= 2);
  expect(deep).toEqual(["create sub/inner 3", "write sub/inner 3"]);
  await deeply.stop();

  await files.write("/watched/a", "1");
  await sh(sandbox, "cd /watched && chmod 600 a && mv a b && rm b");
  await eventually(() => flat.includes("remove b"));
  expect(flat).toEqual(["create a", "write a", "chmod a", "rename a", "create b", "remove b"]);
  await files.remove("/watched");
  await eventually(() => exits.length === 2);
  expect(exits).toEqual([undefined, "NotFoundError"]);
});

test("a signed URL opens one file of one sandbox, for one use and for a time", async () => {
  const options = { user: "app", useSignatureExpiration: 3600 };
  const upload = await sandbox.uploadUrl("page.html", options);
  const posted = await fetch(upload, { method: "POST", body: formWith("<script>", "ignored") });
  expect(await posted.json()).toMatchObject([{ path: "/home/app/page.html" }]);
  await fetch(await sandbox.uploadUrl(), { method: "POST", body: formWith("named", "by-form") });
  expect(await files.read("by-form")).toBe("named");

  const download = await sandbox.downloadUrl("page.html", options);
  const response = await fetch(download);
  expect(await response.text()).toBe("<script>");
  expect(Object.fromEntries(response.headers)).toMatchObject({
    "content-type": "application/octet-stream",
    "x-content-type-options": "nosniff",
    "access-control-allow-origin": "*",
  });
  // This sandbox is newer than the node's first look at a signature.
  const other = await Sandbox.create();
  await other.files.write("/home/app/page.html", "the other's");
  const others = await other.downloadUrl("/home/app/page.html");
  expect(await (await fetch(others)).text()).toBe("the other's");

  await other.kill();
  const withColon = new URL(await sandbox.downloadUrl("/etc/passwd:read:0"));
  withColon.searchParams.set("path", "/etc/passwd");
  withColon.searchParams.set("username", "0:read:");
  for (const refused of [
    upload,
    others,
    withColon,
    download.replace("page.html", ".profile"),
    download.replace("username=app", "username=root"),
    download.replace(/&signature_expiration=\d+/, ""),
    download.replace(/&signature=[^&]+/, ""),
    await sandbox.downloadUrl("/etc/passwd", { useSignatureExpiration: -10 }),
  ]) {
    expect((await fetch(refused)).status, String(refused)).toBe(401);
  }
});

test("files are also served at the host that an SDK without E2B_SANDBOX_URL asks", async () => {
  const headers = { "x-access-token": sandbox.envdAccessToken };
  const { body } = await visit(sandbox.getHost(49_983), headers, "/files?path=/etc/group");
  expect(body).toContain("app:x:1000:");
});
