// Holds the stand-in to hypeman's official SDK, a client that shares nothing with Barista's own.
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { mkdtemp, writeFile } from "node:fs/promises";
import { type AddressInfo, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import Hypeman from "@onkernel/hypeman";
import type { Instance, InstanceCreateParams } from "@onkernel/hypeman/resources/instances";
import { afterAll, afterEach, beforeAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";
import { busyboxImage, nodeImage } from "../support/images.js";
import { startRegistry } from "../support/registry.js";
import { ask, SERVER_SOURCE } from "../support/workload.js";
import { startStandIn } from "./stand-in/index.js";

const PATIENCE = { timeout: 60_000, interval: 20 };
/** Long enough that even a busy host makes its next call within it. */
const SLOW_SETTLE_MS = 700;

const unpacked: string[] = [];
const onVolume = vi.fn(async (dir) => void unpacked.push(dir));
const standIn = await startStandIn({ onVolume });
const { settleMs, version } = standIn;
const clientWith = (apiKey: string) => new Hypeman({ baseURL: standIn.url, apiKey, maxRetries: 0 });
const client = clientWith(standIn.apiKey);
const { images, instances, snapshots, volumes } = client;

const refuses = (call: Promise<unknown>, status: number, code?: string) =>
  expect(call).rejects.toMatchObject({ status, ...(code && { error: { code } }) });
const imageWhen = (name: string, status: string) =>
  vi.waitUntil(
    () =>
      images.get(name).then(
        (image) => image.status === status && image,
        () => false as const,
      ),
    PATIENCE,
  );
const create = (request: Partial<InstanceCreateParams> = {}) =>
  instances.create({ name: "vm", image: "test/busybox:v1", ...request });
const addressOf = (instance: Instance) => instance.network?.ip ?? "";

async function reaches(id: string, state: Instance["state"]) {
  expect(await instances.wait(id, { state })).toEqual({ state, timed_out: false });
  return instances.get(id);
}

/** An instance that exists, for the price of no boot. */
async function createStopped(request: Partial<InstanceCreateParams> = {}) {
  standIn.failNextBoot = true;
  await refuses(create(request), 500);
  return (await instances.list()).at(-1) as Instance;
}

async function push(from: string, name: string, token = standIn.apiKey) {
  const flags = ["--dest-tls-verify=false", `--dest-registry-token=${token}`];
  const to = `docker://${new URL(standIn.url).host}/${name}`;
  await run("skopeo", ["--insecure-policy", "copy", ...flags, from, to]);
}

async function upload(id: string, name = id) {
  const dir = await mkdtemp(join(tmpdir(), "barista-volume-"));
  await writeFile(join(dir, "greeting"), "hello\n");
  const archive = execFileSync("tar", ["-cz", "-C", dir, "greeting"]);
  await remove(dir);
  return volumes.createFromArchive(archive, { id, name, size_gb: 1, tags: { id } });
}

beforeAll(async () => {
  await push(await busyboxImage(), "test/busybox:v1");
  await imageWhen("test/busybox:v1", "ready");
});
afterEach(async () => {
  Object.assign(standIn, { settleMs, version, withoutAuthentication: false });
  for (const { id } of await instances.list()) {
    await instances.delete(id, { graceful_shutdown: false });
  }
});
afterAll(() => standIn.close());

describe("the server", () => {
  test("wants its token everywhere but at /health, unless it is told not to", async () => {
    const stranger = clientWith("wrong");
    expect(await stranger.health.check()).toEqual({ status: "ok" });
    await refuses(stranger.instances.list(), 401);
    await expect(push(await busyboxImage(), "test/other:v1", "wrong")).rejects.toThrow();
    standIn.withoutAuthentication = true;
    expect(await stranger.instances.list()).toEqual([]);
  });

  test("states its version only if it has the route for that", async () => {
    standIn.version = "abc1234";
    expect(await client.capabilities.get()).toMatchObject({
      server: { version: "abc1234" },
      network: { gateway: standIn.gateway },
    });
    standIn.version = undefined;
    await refuses(client.capabilities.get(), 404);
  });
});

describe("an image", () => {
  test("that is pushed is named without the server's address, and keeps its digest", async () => {
    const digest = await run("skopeo", ["inspect", "--format={{.Digest}}", await busyboxImage()]);
    expect(await images.get(`test/busybox@${digest.trim()}`)).toMatchObject({
      name: "docker.io/test/busybox:v1",
      cmd: ["sleep", "infinity"],
    });
  });

  test("is pulled in the background, and can fail without a cause", async () => {
    const registry = await startRegistry();
    onTestFinished(() => registry.stop());
    const { image: name, digest } = await registry.push(await busyboxImage(), "app:v1");
    const pinned = `${registry.address}/app@${digest}`;
    await refuses(images.create({ name: `${registry.address}/absent` }), 404);

    standIn.failNextConversion = true;
    expect(await images.create({ name })).toMatchObject({ status: "pending", digest });
    expect(await imageWhen(pinned, "failed")).toMatchObject({ error: null });
    await refuses(create({ image: pinned }), 400, "image_not_ready");

    await images.create({ name });
    await imageWhen(name, "ready");
    const { id } = await createStopped({ image: name });
    await images.delete(name);
    expect(await images.list()).not.toContainEqual(expect.objectContaining({ name }));
    await refuses(instances.start(id, {}), 404);
  });
});

describe("a volume", () => {
  test("may share its name, which then finds nothing, but not its id", async () => {
    await Promise.all([upload("a/1", "twin"), upload("a 2", "twin")]);
    await refuses(volumes.get("twin"), 409, "ambiguous");
    await refuses(upload("a/1"), 409, "already_exists");
    expect(await volumes.list({ tags: { id: "a/1" } })).toEqual([await volumes.get("a/1")]);
    expect(readFileSync(`${unpacked.at(-1)}/greeting`, "utf8")).toBe("hello\n");
  });

  test("is made by neither of two uploads that overlap", async () => {
    const uploads = [upload("raced"), upload("raced")].map((one) =>
      one.catch(({ status }) => status),
    );
    // The first is held until the second has been refused.
    onVolume.mockImplementationOnce(async () => void (await Promise.race(uploads)));
    expect((await Promise.all(uploads)).sort()).toEqual([409, 500]);
    await refuses(volumes.get("raced"), 404);
  });

  test("stays attached to the instance that a failed boot leaves", async () => {
    await upload("held");
    const { id, state } = await createStopped({
      volumes: [{ volume_id: "held", mount_path: "/v" }],
    });
    expect(state).toBe("Stopped");
    await refuses(volumes.delete("held"), 409);
    await refuses(instances.snapshots.create(id, { kind: "Stopped" }), 501);
    await instances.delete(id);
    await volumes.delete("held");
  });
});

describe("a request", () => {
  test("is refused for a bad name, tag or mount path, and for no unknown field", async () => {
    await refuses(create({ name: "Upper" }), 400);
    await refuses(create({ tags: { key: "a,b" } }), 400);
    await refuses(create({ volumes: [{ volume_id: "any", mount_path: "/run/secret" }] }), 400);
    await refuses(create({ hypervisor: "vz" }), 500, "internal_error");
    const request = { env: { SECRET: "shown" }, unheard_of: true };
    expect(await createStopped(request)).toMatchObject({ env: request.env, overlay_size: "10GB" });
    expect(standIn.requests.findLast(({ body }) => body)).toMatchObject({
      method: "POST",
      path: "/instances",
      body: request,
    });
  });

  test("finds neither of two instances with one name, and filters only by brackets", async () => {
    const mine = await createStopped({ tags: { node: "mine" } });
    await createStopped({ tags: { node: "other" } });
    await refuses(instances.get("vm"), 404);
    await refuses(instances.delete("vm"), 404);
    expect(await instances.list({ tags: { node: "mine" } })).toEqual([mine]);
    expect(await client.get("/instances?tags=node%3Dmine")).toHaveLength(2);
  });

  test("about snapshots needs the real id, a body and a name that is not empty", async () => {
    const { id } = await createStopped();
    await refuses(instances.snapshots.create(id, { kind: "Stopped", name: "" }), 400);
    await refuses(instances.snapshots.create(id, { kind: "Standby" }), 409);
    const snapshot = await instances.snapshots.create(id, { kind: "Stopped", name: "one" });
    await refuses(instances.snapshots.create(id, { kind: "Stopped", name: "one" }), 409);
    await refuses(client.get(`/instances/${id}/snapshots`), 405);
    await refuses(client.post(`/instances/${id}/snapshots/${snapshot.id}/restore`), 400);
    await refuses(client.post(`/instances/${id}/start`), 400);
    expect(await snapshots.list({ source_instance_id: "vm" })).toEqual([]);
    expect(await snapshots.list({ source_instance_id: id })).toEqual([snapshot]);
    await snapshots.delete(snapshot.id);
    await refuses(snapshots.get(snapshot.id), 404);
  });
});

describe("a VM", () => {
  test("runs its entrypoint as root, before the image's command, on a disk that lasts", async () => {
    await upload("files");
    const script = `echo "$0 $1 $WORD $(cat /files/greeting)"; touch /files/new 2>&-  || echo read-only
      echo >>/tmp/boots; boots=$(wc -l </tmp/boots); mount -t tmpfs none /tmp && exit $boots`;
    const { id } = await create({
      entrypoint: ["sh", "-c", script],
      env: { WORD: "word" },
      volumes: [{ volume_id: "files", mount_path: "/files", readonly: true }],
    });
    expect(await reaches(id, "Stopped")).toMatchObject({ exit_code: 1 });
    expect(await standIn.consoleOf(id)).toBe("sleep infinity word hello\nread-only\n");

    const snapshot = await instances.snapshots.create(id, { kind: "Stopped" });
    await instances.start(id, {});
    expect(await reaches(id, "Stopped")).toMatchObject({ exit_code: 2 });
    await instances.snapshots.restore(snapshot.id, { id, target_state: "Running" });
    expect(await reaches(id, "Stopped")).toMatchObject({ exit_code: 2 });
  });

  test("is answered for before it has settled, and is stopped with SIGTERM", async () => {
    vi.useFakeTimers({ toFake: ["performance"] });
    onTestFinished(() => void vi.useRealTimers());
    const settlesIn = (state: string) => {
      vi.advanceTimersByTime(SLOW_SETTLE_MS);
      return reaches(id, state);
    };
    standIn.settleMs = SLOW_SETTLE_MS;
    const { id, state } = await create();
    expect(state).toBe("Initializing");
    await refuses(instances.standby(id), 409, "invalid_state");
    await settlesIn("Running");

    await instances.standby(id);
    await refuses(instances.start(id, {}), 409);
    await refuses(instances.stop(id), 409);
    expect(await instances.restore(id)).toMatchObject({ state: "Standby" });
    await settlesIn("Paused");
    await settlesIn("Running");
    expect(await instances.stop(id)).toMatchObject({ state: "Stopped", exit_code: 143 });
  });

  test("keeps its memory across a standby, and gets memory and disk back from a snapshot", async () => {
    await push(await nodeImage(), "test/node:v1");
    await imageWhen("test/node:v1", "ready");
    const listener = createServer((socket) => socket.on("error", () => {}));
    await once(listener.listen(0, standIn.gateway), "listening");
    onTestFinished(() => void listener.close());

    // The workload's `write` counts both in memory and in a file.
    const source = `${SERVER_SOURCE}; actions.file = () => fs.readFileSync("/writes", "utf8")`;
    const created = await create({
      image: "test/node:v1",
      entrypoint: ["node", "-e", source],
      cmd: [],
      env: { HEAP_MIB: "32" },
      network: { egress: { enabled: true, enforcement: { mode: "all" } } },
    });
    const { id } = created;
    const call = async (action: string) => ask(addressOf(await reaches(id, "Running")), action);
    await vi.waitFor(() => call("write"), PATIENCE);
    const connected = once(listener, "connection");
    await call(`hold?${standIn.gateway}:${(listener.address() as AddressInfo).port}`);
    await connected;
    const { secret } = (await call("state")) as { secret: string };
    const stats = await instances.stats(id);
    expect(stats.memory_rss_bytes).toBeGreaterThan(32 << 20);
    expect(stats.cpu_seconds).toBeGreaterThan(0);

    const pids = standIn.pidsOf(id);
    expect(await instances.standby(id)).toMatchObject({ state: "Standby", has_snapshot: true });
    expect(pids.filter((pid) => existsSync(`/proc/${pid}`))).toEqual([]);
    expect(await snapshots.list({ source_instance_id: id })).toEqual([]);
    await instances.snapshots.create(id, { kind: "Standby" });
    standIn.failNextRestore = true;
    await refuses(instances.restore(id), 500);
    expect(await instances.get(id)).toMatchObject({ state: "Standby" });
    expect(addressOf(await instances.restore(id))).not.toBe(addressOf(created));
    expect(await call("state")).toMatchObject({ secret, writes: 1 });
    expect(await call("turns")).toBeLessThan(20);

    const snapshot = await instances.snapshots.create(id, { kind: "Standby" });
    await call("write");
    await refuses(instances.snapshots.restore(snapshot.id, { id }), 409);
    await standIn.kill(id);
    expect(await instances.get(id)).toMatchObject({ state: "Stopped", exit_code: null });
    await instances.snapshots.restore(snapshot.id, { id });
    expect(await call("state")).toMatchObject({ secret, writes: 1 });
    expect(await call("file")).toBe("1\n");
  });

  test("outlives a lost reply and the daemon, and reaches another", async () => {
    standIn.dropNextCreateReply = true;
    const serving = create({ cmd: ["nc", "-ll", "-p", "7", "-e", "echo", "neighbour"] });
    await expect(serving).rejects.toBeInstanceOf(Hypeman.APIConnectionError);
    await standIn.goDown();
    await expect(client.health.check()).rejects.toBeInstanceOf(Hypeman.APIConnectionError);
    await standIn.comeUp();

    const [server] = (await instances.list()) as [Instance];
    const script = `until nc ${addressOf(server)} 7 | grep neighbour; do sleep 0.1; done`;
    const { id } = await create({ cmd: ["sh", "-c", script] });
    expect(await reaches(id, "Stopped")).toMatchObject({
      exit_code: 0,
      network: { name: "default" },
    });
  });
});
