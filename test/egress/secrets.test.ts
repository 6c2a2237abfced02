import { randomBytes } from "node:crypto";
import { readFile, rename } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { run as runProgram } from "../../src/host/programs.js";
import { cliFor, launch } from "../cli/cli.js";
import { meetsAll } from "../support/extent.js";
import { untilTidied } from "../support/host.js";
import { runtimesThat } from "../support/matrix.js";
import { curl, NO_SUCH_NAME, nodeOnInternet } from "./guests.js";

const newValue = () => `sk-${randomBytes(16).toString("hex")}$&`;
const WITH_KEY = '-H "Authorization: Bearer $API_KEY"';
const STATUS = "-o /dev/null -w '%{http_code}'";

describe.each(runtimesThat("egressControl"))("on %s", async (runtime) => {
  const { internet, node, barista, run } = await nodeOnInternet({ runtimes: [runtime] });
  const cli = cliFor(node.socket);
  const value = newValue();
  const domains = ["api.test", "forged.test"];
  // As `echo` on Windows would give it.
  const setting = launch(["secret", "set", "API_KEY", "--domain", ...domains], cli);
  expect(await setting.finish(`${value}\r\n`)).toMatchObject({ code: 0 });
  const box = await run({ secrets: ["API_KEY"], allowDomains: [...domains, "other.test"] });
  const placeholder = (await box.exec("echo -n $API_KEY")).stdout;
  const last = () => internet.requests.at(-1);

  async function keySentBy(from: typeof box, name = "api.test") {
    expect(await curl(from, `${WITH_KEY} https://${name}`)).toBe(name);
    return last().headers.authorization.replace("Bearer ", "");
  }

  test("the value reaches its own host, and any other gets the placeholder", async () => {
    expect(placeholder).toMatch(/^barista_secret_\w+$/);
    expect(await keySentBy(box)).toBe(value);
    expect(await keySentBy(box, "other.test")).toBe(placeholder);
    expect(await curl(box, "https://closed.test")).toBe(NO_SUCH_NAME);
  });

  test("after a use, a pause and a fork, nothing that the node keeps has the value", async () => {
    await keySentBy(box);
    await box.exec("echo $API_KEY >/kept; sync");
    await box.checkpoint();
    const fork = await box.fork({ requireMemory: true });
    expect(await keySentBy(fork)).toBe(value);
    for (const it of [box, fork]) {
      await it.pause({ requireMemory: true });
      await untilTidied(it.id);
    }
    const filesWith = async (text: string) => {
      const skipped = ["--exclude-dir=images", "--exclude-dir=bundles", "--devices=skip"];
      const args = ["-rlF", ...skipped, "-e", text, node.dataDir];
      // A draft may be renamed meanwhile, as when checksums are added. Any other error is in the result.
      const search = `grep "$@" 2>&1 | sed '/[.]draft: No such file/d'`;
      return (await runProgram("sh", ["-c", search, "-", ...args])).trim();
    };
    // The placeholder is the control: the search does see into memory and disks.
    expect(await filesWith(placeholder)).toMatch(/\/memory\//);
    expect(await filesWith(placeholder)).toMatch(/\/disk/);
    expect(await filesWith(value)).toBe("");

    await box.resume({ requireMemory: true });
    const shown = [
      ["secret", "ls"],
      ["get", box.id],
      ["connections", box.id],
      ["logs", box.id],
    ];
    const outputs = await Promise.all(shown.map((args) => cli.barista("--json", ...args)));
    const events = await node.events(box.id, ({ message }) => message.startsWith("from="));
    expect([...outputs, node.log, ...events.map((it) => it.message)].join()).not.toContain(value);
    expect(await keySentBy(box)).toBe(value);
    await fork.destroy();
  });

  if (!meetsAll(runtime)) return;

  test.each(["--http1.1", "--http2"])("with %s, only credentials are swapped", async (version) => {
    await curl(
      box,
      `${version} ${WITH_KEY} -H Version:$API_KEY -d $API_KEY https://api.test/?$API_KEY`,
    );
    const headers = { authorization: `Bearer ${value}`, version: placeholder };
    expect(last()).toMatchObject({ url: `/?${placeholder}`, body: placeholder, headers });
    const spoken = await curl(box, `${version} -o /dev/null -w '%{http_version}' https://api.test`);
    expect(`--http${spoken}`).toBe(version);
  });

  test("Basic authentication is swapped inside its base64", async () => {
    await curl(box, "--user git:$API_KEY https://api.test");
    expect(last().headers.authorization).toBe(`Basic ${btoa(`git:${value}`)}`);
  });

  test("plain HTTP never gets the value", async () => {
    await curl(box, `${WITH_KEY} http://api.test`);
    expect(last().headers.authorization).toBe(`Bearer ${placeholder}`);
  });

  test("a host with a certificate that is not trusted gets no request at all", async () => {
    const count = internet.requests.length;
    expect(await curl(box, `${WITH_KEY} https://forged.test`)).toContain("nothing was sent");
    expect(internet.requests).toHaveLength(count);
  });

  test.each(["--http1.1", "--http2"])("with %s, another name in Host gets 421", async (version) => {
    const statusFor = (host: string) =>
      curl(box, `${version} ${STATUS} ${WITH_KEY} -H 'Host: ${host}' https://api.test`);
    expect([await statusFor("api.test"), await statusFor("other.test")]).toEqual(["200", "421"]);
    expect(last().headers.host).toBe("api.test");
  });

  test("a redirect does not take the value to another host", async () => {
    await curl(
      box,
      `${WITH_KEY} --location-trusted 'https://api.test/redirect?https://other.test/'`,
    );
    const seen = internet.requests.slice(-2).map(({ headers }) => headers);
    expect(seen).toMatchObject([
      { host: "api.test", authorization: `Bearer ${value}` },
      { host: "other.test", authorization: `Bearer ${placeholder}` },
    ]);
  });

  test("an answer's header that quotes the value has the placeholder", async () => {
    const head = await curl(box, `${WITH_KEY} -i https://api.test/quote?authorization`);
    expect(head).toContain(`x-quote: Bearer ${placeholder}`);
  });

  test("a WebSocket opens with the value", async () => {
    const upgrade = ["Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"];
    const headers = [...upgrade, `Sec-WebSocket-Key: ${btoa("x".repeat(16))}`];
    const args = `--http1.1 -sN ${WITH_KEY} ${headers.map((it) => `-H '${it}'`).join(" ")}`;
    const command = await box.spawn(`curl ${args} https://api.test`);
    for await (const piece of command.stdout) if (String(piece).includes("hello")) break;
    expect(last().headers).toMatchObject({
      upgrade: "websocket",
      authorization: `Bearer ${value}`,
    });
  });

  test("a rule sets a header, on an instance that had no secret when it started", async () => {
    const later = await run();
    await cli.barista("update", later.id, "--set-header", `api.test=X-Key: is \${API_KEY}`);
    await curl(later, "-H 'X-Key: mine' https://api.test");
    expect(last().headers["x-key"]).toBe(`is ${value}`);
    await curl(later, "https://other.test");
    expect(last().headers).not.toHaveProperty("x-key");
    await later.destroy();
  });

  test("a fork of a template takes another secret under the same placeholder", async () => {
    const another = newValue();
    await barista.secrets.set("TENANT", another, { domains });
    await cli.barista("template", "create", "base", box.id);
    const fork = await barista.runFrom("base", { secrets: { API_KEY: "TENANT" } });
    expect((await fork.exec("echo -n $API_KEY")).stdout).toBe(placeholder);
    expect([await keySentBy(fork), await keySentBy(box)]).toEqual([another, value]);
    await fork.destroy();
  });

  test("without its key file the node says so, and the session goes on", async () => {
    const [usual, elsewhere] = [join(node.dataDir, "secret-key"), join(node.dir, "key")];
    await rename(usual, elsewhere);
    await node.restart();
    await expect(barista.secrets.set("NEW", "x", { domains })).rejects.toThrow("Put it back");
    await expect(readFile(usual)).rejects.toThrow("ENOENT");
    expect(await keySentBy(box)).toBe(placeholder);
    const args = [...node.settings.args, "--secret-key-file", elsewhere];
    await node.restart("SIGTERM", { ...node.settings, args });
    expect(await keySentBy(box)).toBe(value);
  });

  test("a new value and a removal hold at once, for a paused instance and its fork too", async () => {
    const fork = await box.fork();
    await box.pause();
    const rotated = newValue();
    await barista.secrets.set("API_KEY", rotated);
    expect(await keySentBy(fork)).toBe(rotated);
    await box.resume();
    expect(await keySentBy(box)).toBe(rotated);
    await cli.barista("secret", "rm", "API_KEY");
    expect([await keySentBy(box), await keySentBy(fork)]).toEqual([placeholder, placeholder]);
  });
});
