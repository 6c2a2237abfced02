import { once } from "node:events";
import { readFile, writeFile } from "node:fs/promises";
import { type AddressInfo, createServer } from "node:net";
import { basename, dirname, join } from "node:path";
import { ulid } from "ulid";
import { expect, onTestFinished, test } from "vitest";
import { makeImage } from "../../src/images/make-image.js";
import { InstanceState } from "../../src/sdk/index.js";
import { nodeForFile } from "../support/fixtures.js";
import { addBusybox, busyboxImage } from "../support/images.js";
import { cliFor, launch } from "./cli.js";

const node = await nodeForFile({ args: ["--listen", "127.0.0.1:0"] });
const image = await busyboxImage();
const { env, attempt, barista, json } = cliFor(node.socket);
const stateOf = async (instance: string) => (await json("get", instance))[0].state;
const ULID = /^[0-7][0-9A-Z]{25}$/;

test("an instance goes through its whole life by name", async () => {
  const id = await barista("run", "--name", "life", image, "--", "sleep", "1000");
  expect(id).toMatch(ULID);
  await barista("exec", "life", "--", "sh", "-c", "echo disk >/kept; echo memory >/tmp/kept");

  const pause = await attempt("pause", "life", "--require-memory");
  expect(pause).toEqual({ code: 0, stdout: "", stderr: expect.stringMatching(/pause: done in/) });
  expect(await barista("ls")).toMatch(new RegExp(`^${id} +life +PAUSED +no +runsc +oci:`, "m"));
  await barista("resume", "life", "--require-memory");
  expect(await barista("exec", "life", "cat", "/kept", "/tmp/kept")).toBe("disk\nmemory");

  await barista("stop", "life", "--grace-seconds", "1");
  expect(await barista("get", "life")).toMatch(/^state +STOPPED\n.*^stopped +on request/ms);
  await barista("start", "life");
  expect(await barista("exec", "life", "cat", "/kept")).toBe("disk");

  await barista("destroy", "life");
  expect(await stateOf(id)).toBe("INSTANCE_STATE_DESTROYED");
  expect(await barista("ls")).not.toContain(id);
  expect(await barista("ls", "--all")).toContain(id);
});

test("pull reads a path from the client's folder, and its name serves as an image", async () => {
  const layout = image.split(":")[1] ?? "";
  const pull = ["pull", `oci:${basename(layout)}:latest`, "--as", "mine"];
  const { stdout } = await launch(pull, { env, cwd: dirname(layout) }).finish();
  expect(stdout).toMatch(/^sha256:[0-9a-f]{64}\n$/);
  const [instance] = await json("get", await barista("create", "mine"));
  expect(instance).toMatchObject({ state: "INSTANCE_STATE_CREATED", digest: stdout.trim() });
});

test("create takes its image, digest and id as options", async () => {
  const { digest } = await json("pull", image);
  for (const pinned of [["--image", "app", "--digest", digest], [`--image=app@${digest}`]]) {
    const id = ulid();
    expect(await barista("create", ...pinned, "--instance-id", id, "--", "ls", "-l")).toBe(id);
    expect((await node.get(id)).spec).toMatchObject({
      template: { oci: { digest } },
      process: { args: ["ls", "-l"] },
    });
  }
});

test("every option of run takes effect", async () => {
  const server = createServer((socket) => socket.on("error", () => {}).end("from the host\n"));
  onTestFinished(() => void server.close());
  await once(server.listen(0, "127.0.0.1"), "listening");
  const { port } = server.address() as AddressInfo;

  const options = [
    ...["--label", "team=a=b", "--runtime", "runsc", "-e", "GIVEN=x y", "-e", "PASSED_ON"],
    ...["-w", "/home/app", "-u", "app", "--allow-host", String(port)],
    ...["--vcpu", "1", "--mem-mib", "300", "--disk-mib", "200", "--ready-cmd", "test -s seen"],
    ...["--pre-snapshot-cmd", "echo pre >>hooks", "--post-restore-cmd", "echo post >>hooks"],
  ];
  const workload = 'sleep 1; echo "$GIVEN,$PASSED_ON,$PWD,$(id -un)" >seen; sleep 1000';
  const run = launch(["run", ...options, image, "sh", "-c", workload], {
    env: { ...env, PASSED_ON: "z" },
  });
  const id = (await run.finish()).stdout.trim();

  expect(await node.sh(id, "cat seen")).toBe("x y,z,/home/app,app");
  expect(await node.sh(id, `nc host.barista.internal ${port}`)).toBe("from the host");
  await barista("pause", id);
  await barista("resume", id);
  expect(await node.sh(id, "cat hooks")).toBe("pre\npost");
  expect((await json("get", id))[0]).toMatchObject({
    labels: { team: "a=b" },
    resources: { vcpu: 1, mem_mib: 300, disk_mib: 200 },
    command: ["sh", "-c", workload],
    user: "app",
    workdir: "/home/app",
    network: { none: false, allow_host_ports: [port], allow_nets: [] },
    failure: null,
  });
  const shown = await barista("get", id);
  expect(shown).toMatch(/^command +sh -c "sleep 1; .*\nuser +app$/m);
  expect(shown).toMatch(new RegExp(`^network +default, allowing host port ${port}$`, "m"));
});

test("a command replaces CMD, and --entrypoint replaces both", async () => {
  const config = { entrypoint: ["/bin/sh", "-c", "exit $0"], cmd: ["11"] };
  const exits = await makeImage(join(node.dir, "exits"), "latest", addBusybox, config);
  const endOf = async (...args: string[]) => {
    const { stdout, stderr } = await attempt("run", "--ready-cmd", "false", ...args);
    const id = stdout.trim() || /Instance (\w+) stopped before/.exec(stderr)?.[1];
    return (await node.get(id ?? stderr)).stopReason?.exitCode;
  };
  expect(await endOf(exits)).toBe(11);
  expect(await endOf(exits, "12")).toBe(12);
  expect(await endOf("--entrypoint", "/bin/true", exits)).toBe(0);
  expect(await endOf("--entrypoint", "", exits, "/bin/sh", "-c", "exit 13")).toBe(13);
});

test("a workload that ends with 0 before it is ready is a success", async () => {
  expect(await barista("run", "--ready-cmd", "false", image, "true")).toMatch(ULID);
});

test("a workload that fails before it is ready fails the run, which names the instance", async () => {
  const { code, stdout, stderr } = await attempt("run", "--ready-cmd", "false", image, "false");
  expect([code, stdout]).toEqual([1, ""]);
  const [instance] = await json("get", /barista destroy (\w+)/.exec(stderr)?.[1] ?? "");
  expect(instance.stop_reason).toMatchObject({ requested: false, exit_code: 1 });
});

test("a degradation is shown on stderr, with and without --json", async () => {
  const id = await barista(
    "run",
    "--pre-snapshot-cmd",
    "exit 7",
    "--post-restore-cmd=false",
    image,
  );
  expect((await attempt("pause", id)).stderr).toMatch(/^pause: degraded: .*7/m);
  const { code, stdout, stderr } = await attempt("resume", id, "--json");
  expect(code).toBe(0);
  expect(JSON.parse(stderr).degraded).toBe(JSON.parse(stdout).degraded);
});

test("--json has the keys that scripts rely on", async () => {
  const operation = await json("run", image);
  expect(operation).toMatchObject({
    instance_id: expect.stringMatching(ULID),
    op_id: expect.stringMatching(ULID),
    kind: "run",
    state: "OPERATION_STATE_DONE",
    reason: null,
    message: null,
    degraded: "",
    froze_workload: false,
  });
  expect(await json("operation", operation.op_id)).toEqual(operation);
  expect(await barista("operation", operation.op_id)).toContain(operation.steps[0].name);

  const [instance] = await json("get", operation.instance_id);
  expect(instance).toMatchObject({
    instance_id: operation.instance_id,
    state: "INSTANCE_STATE_RUNNING",
    ready: true,
    runtime: "runsc",
    latest_snapshot_id: "",
    ttl_deadline: null,
    wake_at: null,
    stop_reason: null,
    egress: null,
    created_at: Number((await node.get(operation.instance_id)).createdAt?.seconds),
  });
  expect(await json("ls")).toContainEqual(instance);
});

test("node info shows the runtime and what it can do", async () => {
  const { nodeId } = await node.api.getNodeInfo({});
  expect(await barista("node", "info")).toMatch(new RegExp(`${nodeId}.*memory_snapshot`, "s"));
  expect(JSON.parse(await barista("node", "info", "--json"))).toMatchObject({
    node_id: nodeId,
    runtimes: [
      { name: "runsc", capabilities: { memory_snapshot: true, hardware_isolation: false } },
    ],
  });
});

test("events replays from a cursor, and then follows one instance", async () => {
  const id = await barista("create", "--name", "watched", image);
  const follow = ["events", "--instance", "watched", "--from-cursor", "0"];
  const [asJson, asText] = [launch([...follow, "--json"], { env }), launch(follow, { env })];
  onTestFinished(() => void asText.child.kill());
  onTestFinished(() => void asJson.child.kill());
  await asJson.printed(/INSTANCE_STATE_CREATED/);
  await barista("create", image);
  await barista("destroy", id);
  await asText.printed(new RegExp(`^\\d+ \\S+Z ${id} STATE_CHANGED DESTROYED`, "m"));
  const events = (await asJson.printed(/^.*INSTANCE_STATE_DESTROYED[^\n]*/s)).split("\n");
  for (const event of events) expect(JSON.parse(event).instance_id).toBe(id);
  expect(JSON.parse(events.at(-1) ?? "")).toMatchObject({
    cursor: expect.any(Number),
    type: "EVENT_TYPE_STATE_CHANGED",
    op_id: expect.stringMatching(ULID),
    message: expect.any(String),
    stop_reason: null,
  });
});

test.each([
  [1, "INSTANCE_NOT_FOUND", "NotFound", ["pause", "nobody"]],
  [1, "UNSPECIFIED", "NotFound", ["operation", ulid()]],
  [3, "CAPABILITY_MISSING", "FailedPrecondition", ["run", "--require-hardware-isolation", image]],
  [6, "INVALID_SPEC", "InvalidArgument", ["create", "--instance-id", "no-ulid", image]],
])("exit code %i goes with %s and %s", async (exitCode, reason, status, args) => {
  const { code, stdout, stderr } = await attempt("--json", ...args);
  expect([code, stdout]).toEqual([exitCode, ""]);
  expect(JSON.parse(stderr)).toEqual({
    error: expect.not.stringContaining("ERROR_REASON"),
    reason: `ERROR_REASON_${reason}`,
    code: status,
  });
});

test("an operation that fails is printed, and gives its reason's exit code", async () => {
  const { code, stdout } = await attempt("pull", `oci:${node.dir}/absent:latest`, "--json");
  expect(code).toBe(6);
  expect(JSON.parse(stdout)).toMatchObject({
    state: "OPERATION_STATE_FAILED",
    reason: "ERROR_REASON_TEMPLATE_NOT_FOUND",
    message: expect.stringContaining("absent"),
  });
});

test("a verb waits for a busy instance, or exits with 4 under --strict, and Ctrl-C ends only a wait", async () => {
  const id = await barista("run", "--pre-snapshot-cmd", "sleep 10", image);
  const pause = launch(["pause", id], { env });
  await node.untilState(id, InstanceState.PAUSING);
  pause.child.kill("SIGINT");
  const stops = [["--strict"], ["--grace-seconds", "0"]].map((flags) =>
    attempt("stop", id, ...flags),
  );
  expect(await Promise.all(stops)).toMatchObject([{ code: 4 }, { code: 0 }]);
  const events = await node.events(id, ({ state }) => state === InstanceState.STOPPED);
  expect(events.map(({ state }) => state)).toContain(InstanceState.PAUSED);
});

test("serve fails and exits when its port is taken", async () => {
  const place = ["--data-dir", join(node.dir, "second"), "--listen", node.addresses[1] ?? ""];
  const { code, stdout, stderr } = await attempt(
    "serve",
    ...place,
    "--dns=127.0.0.1",
    "--runtime=runsc",
  );
  expect([code === 0, stdout]).toEqual([false, ""]);
  expect(stderr).toContain(node.addresses[1]);
});

test("TCP takes the token from a file or the environment", async () => {
  const overTcp = ["ls", "--node", node.addresses[1] ?? ""];
  const refused = await attempt(...overTcp);
  expect([refused.code, refused.stderr]).toEqual([1, expect.stringContaining("token")]);

  const token = (await readFile(join(node.dataDir, "token"), "utf8")).trim();
  const file = join(node.dir, "token-from-windows");
  await writeFile(file, `\uFEFF${token}\r\n`);
  expect((await attempt("--token-file", file, ...overTcp)).code).toBe(0);
  expect((await launch(overTcp, { env: { BARISTA_TOKEN: token } }).finish()).code).toBe(0);
});
