import { existsSync, statSync } from "node:fs";
import { symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { cliFor } from "../cli/cli.js";
import { nodeOnInternet } from "../egress/guests.js";
import { eventually } from "../support/driver.js";
import { curlImage } from "../support/images.js";
import { folderWith } from "./context.js";

const { node, barista, internet } = await nodeOnInternet();
await barista.pull(await curlImage(), { name: "tools" });
const SMALL = { memMib: 256, diskMib: 64 };

async function build(folder: string, options = {}) {
  const log = { ran: [] as string[], output: "" };
  const onEvent = ({ case: kind, value }) => {
    if (kind === "step" && /^(RUN|COPY|ADD)/.test(value.text)) log.ran.push(value.text);
    if (kind === "cached") log.ran.pop();
    if (kind === "output") log.output += Buffer.from(value);
  };
  const { digest } = await barista.build(folder, { name: "made", onEvent, ...SMALL, ...options });
  return { digest, ...log };
}

const buildText = async (dockerfile: string, options = {}, files = {}) =>
  build(await folderWith(node.dir, files), { dockerfile, ...options });

const STAGES = String.raw`
ARG BASE=tools
FROM $BASE AS Maker
ARG WORD=default
WORKDIR /out
RUN <<EOF
echo "$WORD" >word; echo made it
truncate -s 9M sparse; ln word hard; ln -s word soft; chown 1000 word
EOF

FROM tools AS unused
RUN exit 1

FROM tools
ENV GREETING="hello there" \
    PLACE=/app
WORKDIR $PLACE
COPY --from=maker /out/ from-maker/
COPY --chown=app:app --chmod=750 src/*.sh ./
COPY --parents --exclude=*.sh src ./tree/
COPY --parents **/data **/keep.log /any/
ADD files.tar.gz /unpacked/
COPY <<EOF note
$GREETING, "you"
EOF
RUN --mount=target=/context rm /bin/yes && ls /context | xargs >listing && chown app . && stat -c %h note /bin/busybox | xargs >>listing
USER app
ENTRYPOINT ["sh", "-c"]
CMD ["echo $GREETING >started; sleep 1000"]
`;

test("stages, ARG, COPY's options, here-documents and .dockerignore work, and each step is cached", async () => {
  const asWindowsSaves = (text: string) => `\uFEFF${text.replaceAll("\n", "\r\n")}`;
  const folder = await folderWith(node.dir, {
    Dockerfile: asWindowsSaves(STAGES),
    ".dockerignore": asWindowsSaves("# keys\n.env\n**/*.log\n!src/keep.log\nDockerfile\n"),
    ".env": "KEY=1",
    "src/a b.sh": "one",
    "src/keep.log": "",
    "src/deep/drop.log": "",
    "src/deep/data": "",
  });
  await run("tar", ["-czf", join(folder, "files.tar.gz"), "-C", join(folder, "src"), "deep/data"]);
  const options = { buildArgs: { WORD: "it's $(given)" } };
  const first = await build(folder, options);
  expect(first.output).toBe("made it\n");

  const box = await barista.run("made", { ...SMALL, readyCmd: "test -s started" });
  const sh = (line: string) => node.sh(box.id, line);
  expect(await sh("id -un; cat started note from-maker/soft listing")).toBe(
    `app\nhello there\nhello there, "you"\nit's $(given)\nfiles.tar.gz src\n1 1`,
  );
  expect(await sh("stat -c '%n %U %a' *.sh from-maker/word")).toBe(
    "a b.sh app 750\nfrom-maker/word app 644",
  );
  expect(await sh("find tree /any /unpacked -type f | sort | xargs")).toBe(
    "/any/src/deep/data /any/src/keep.log /unpacked/deep/data tree/src/deep/data tree/src/keep.log",
  );
  expect(await sh('ls -d /bin/yes /context /out 2>/dev/null; echo "[$WORD]"')).toBe("[]");
  // A guest is told of no holes, so this looks at the host's file.
  const rootfs = join(node.dataDir, "images", first.digest.replace(":", "-"), "rootfs");
  const sparse = statSync(join(rootfs, "app/from-maker/sparse"));
  expect(sparse).toMatchObject({ size: 9 << 20, blocks: 0 });
  // gzip refuses a file that has a further link.
  expect(await sh("stat -c %h note /bin/busybox")).toBe("1\n1");
  await box.destroy();

  await writeFile(join(folder, ".env"), "KEY=2");
  expect(await build(folder, options)).toEqual({ digest: first.digest, ran: [], output: "" });
  await writeFile(join(folder, "src/deep/data"), "changed");
  const changed = await build(folder, options);
  expect(changed.digest).not.toBe(first.digest);
  expect(changed.ran[0]).toMatch(/^COPY --parents/);
  expect((await build(folder, { target: "maker" })).output).toBe("made it\n");
});

test("RUN has the build's network rules and secrets, and the image has neither the value nor the authority", async () => {
  await barista.secrets.set("KEY", "the-real-value", { domains: ["api.test"] });
  const dockerfile = `FROM tools
    COPY authority.pem /etc/ssl/certs/ca-certificates.crt
    RUN curl -sS -H "authorization: $KEY" https://api.test/ && echo "$KEY" >/key; curl -s http://other.test/ || echo refused`;
  const rules = { allowDomains: ["api.test"], secrets: ["KEY"] };
  const built = await buildText(dockerfile, rules, { "authority.pem": internet.authority });
  expect(built.output).toBe("api.test\nrefused\n");
  expect(internet.requests.at(-1)?.headers.authorization).toBe("the-real-value");
  const box = await barista.run("made", SMALL);
  const read = (path: string) => node.sh(box.id, `cat /${path}`);
  expect(await read("key")).not.toContain("the-real-value");
  expect(await read("etc/ssl/certs/ca-certificates.crt")).toBe(internet.authority.trim());
  await box.destroy();
});

test("a step that fails names its line, and leaves neither an instance nor a name", async () => {
  const folder = await folderWith(node.dir, {
    Dockerfile: "FROM tools\n\nRUN echo why >&2; exit 3",
  });
  const { code, stderr } = await cliFor(node.socket).attempt("build", "-t", "broken", folder);
  expect(code).not.toBe(0);
  expect(stderr).toMatch(/^why\n.*Line 3 of the Dockerfile.*ended with 3/ms);
  expect(await barista.list()).toEqual([]);
  expect((await barista.images()).flatMap(({ names }) => names).join()).not.toContain("broken");
});

test.each([
  ["ONBUILD RUN true", "instruction ONBUILD is not served"],
  ["FROB x", "line 2: unknown instruction: FROB"],
  ["COPY --frob a b", "COPY --frob is not served"],
  ["RUN --mount=type=ssh true", "type=ssh is not served"],
  ["RUN --network=host true", "--network=host is not served"],
  ["ADD https://files.test/a /a", "from the network is not served"],
  ["COPY missing /a", 'no "missing" to copy'],
  ["COPY --chown=nobody a /a", 'has no "nobody"'],
  ["FROM oci:/etc:a b", "Write FROM IMAGE"],
])("%s is refused", async (line, message) => {
  await expect(buildText(`FROM tools\n${line}`, {}, { a: "" })).rejects.toThrow(message);
});

test.each([
  [`ENV A=a\n${"ENV A=$A$A\n".repeat(30)}`, "at most 1048576 bytes"],
  [`COPY ${"*a".repeat(15)}*b /`, "take too long"],
])("what would stall the node is refused: %#", async (lines, message) => {
  await expect(buildText(`FROM tools\n${lines}`, {}, { ["a".repeat(200)]: "" })).rejects.toThrow(
    message,
  );
});

test("no symlink and no .. leads COPY to the host's files", async () => {
  const outside = await folderWith(node.dir, { secret: "the host's" });
  const folder = await folderWith(node.dir, { "links/keep": "", payload: "" });
  await symlink(outside, join(folder, "links/out"));
  for (const source of ["links/out/secret", `../../../../..${outside}/secret`]) {
    const dockerfile = `FROM scratch\nCOPY ${source} /`;
    await expect(build(folder, { dockerfile })).rejects.toThrow("There is no");
  }
  await build(folder, { dockerfile: "FROM scratch\nCOPY links /\nCOPY payload /out/" });
  expect(existsSync(join(outside, "payload"))).toBe(false);
});

test("a build that loses its node leaves no instance, and goes on from its cache", async () => {
  const dockerfile = "FROM tools\nRUN echo first\nRUN sleep $(wget -qO- http://files.test/seconds)";
  await writeFile(join(internet.dir, "seconds"), "1000");
  const failed = expect(buildText(dockerfile)).rejects.toThrow();
  await eventually(() => internet.requests.some(({ url }) => url === "/seconds"));
  await node.restart("SIGKILL");
  await failed;
  await eventually(async () => (await barista.list()).length === 0);
  await writeFile(join(internet.dir, "seconds"), "0");
  expect((await buildText(dockerfile)).ran).toEqual([expect.stringContaining("sleep")]);
});

test("the cache is removed, and the image stays whole", async () => {
  const { images } = await barista.removeBuildCache();
  expect(images.length).toBeGreaterThan(5);
  const box = await barista.run("made", SMALL);
  expect(await node.sh(box.id, "curl --version")).toContain("libcurl");
});
