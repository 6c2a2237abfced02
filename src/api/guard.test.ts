// Walks every call of Contract A. Requests are filled in by their fields' names, so a new call is walked too.
import { create, type DescMessage } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { beforeEach, describe, expect, test, vi } from "vitest";
import { DIGESTS } from "../../test/model/stores.js";
import { type TestNode, testNode } from "../../test/model/test-node.js";
import { newId } from "../core/ids.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Grant } from "../gen/barista/node/v1alpha1/projects_pb.js";
import { administrator } from "../projects/callers.js";
import { ACCESS } from "./guard.js";

const METHODS = NodeAgent.methods.map(({ localName }) => localName);
/** Each thing of project red has this word in its name, and no request of the walk that names none has. */
const NAME = "crimson";

let node: TestNode;
let red: Record<string, string>;
let manifest: object;

async function keyOf(project: string, rest = {}) {
  const key = { name: `k${newId()}`, project, ...rest };
  const { token } = await node.as(administrator("token"), () => node.call("createKey", { key }));
  return node.parts.keys.callerWith(token);
}

beforeEach(async () => {
  node = await testNode();
  node.caller = await keyOf("red");
  await node.call("setSecret", { name: NAME, value: "value", domains: [`${NAME}.test`] });
  const instanceId = await node.run({ labels: { team: NAME } }, { name: NAME });
  const { snapshotId, opId } = await node.done("createSnapshot", { instanceId, name: NAME });
  await node.done("createTemplate", { name: NAME, source: instanceId });
  await node.done("pullImage", { image: "registry.invalid/app", name: NAME });
  await node.done("createVolume", { name: NAME });
  const { capsuleId } = await node.done("exportCapsule", { source: instanceId });
  ({ manifest } = await node.call("getCapsule", { capsuleId }));
  red = { instanceId, snapshotId, opId, capsuleId, name: NAME };
});

/** A request whose fields name these things. Of a oneof it has the first member that it can fill. */
function aimed(schema: DescMessage, things: typeof red) {
  const { instanceId, name } = things;
  const values = {
    ...{
      ...things,
      source: instanceId,
      fromOldest: true,
      path: "/a",
      cmd: ["a"],
      port: 80,
      processId: newId(),
      clientId: "a",
    },
    ...{ targetInstanceId: newId(), idempotencyKey: newId() },
    ...(schema.name === "RemoveImageRequest" && { image: name }),
    ...(schema.name === "PushImageRequest" && { image: name }),
    ...(schema.name === "ExportCapsuleRequest" && { snapshotId: "" }),
    ...(schema.name === "ImportCapsuleRequest" && {
      manifest:
        things.capsuleId === red?.capsuleId ? manifest : { ...manifest, lineageId: "another" },
      name: "",
    }),
    ...(schema.name === "CreateVolumeRequest" && { name: newId() }),
  };
  const fields = schema.fields.flatMap((field) => {
    const isPart = field.message && (field.oneof?.name === "frame" || field.name === "fork");
    const value = isPart ? aimed(field.message, things) : values[field.localName];
    if (value === undefined) return [];
    const { oneof, localName } = field;
    return [oneof ? [oneof.localName, { case: localName, value }] : [localName, value]];
  });
  return create(schema, Object.fromEntries(fields.reverse()));
}

/** All that a call gives within a while, or its error. */
async function outcomeOf(name: string, request: object) {
  const call = new AbortController();
  const { methodKind } = NodeAgent.method[name];
  const outcome = { replies: [], code: undefined, message: "" };
  async function* frames() {
    yield request;
  }
  void (async () => {
    const takesStream = /^(client|bidi)/.test(methodKind);
    const reply = await node.open(name, takesStream ? frames() : request, call.signal);
    if (!reply[Symbol.asyncIterator]) outcome.replies.push(reply);
    else for await (const it of reply) outcome.replies.push(it);
  })().catch(
    ({ code, message }) => call.signal.aborted || Object.assign(outcome, { code, message }),
  );
  await node.pass(1000);
  call.abort();
  return outcome;
}

const asText = (value: unknown) =>
  JSON.stringify(value, (_, it) => (typeof it === "bigint" ? String(it) : it));

/** All that red has, as the journal shows it. */
function stateOfRed() {
  const read = node.read.of("red");
  const { projects } = read;
  const stored = [read.instance(red.instanceId), [...read.scanManifests()], read.templates()];
  const events = read.eventsAfter(0n, "", -1);
  const kept = [
    projects.secrets(),
    projects.imageClaims(),
    projects.volumes(),
    projects.capsules(),
    projects.quota(),
  ];
  return asText([stored, events, kept]);
}

test("every call has an access level", () => {
  expect(Object.keys(ACCESS).sort()).toEqual(METHODS.toSorted());
});

const walk = (name: string, things = red) =>
  outcomeOf(name, aimed(NodeAgent.method[name].input, things));
const nothing = () => ({
  instanceId: newId(),
  snapshotId: newId(),
  opId: newId(),
  capsuleId: "none",
  name: "nothing",
});

describe.each(["id", "name"])("aimed at a project's things by %s,", (by) => {
  const byName = (all: typeof red) => ({ ...all, instanceId: all.name, snapshotId: all.name });
  const named = (all: typeof red) => (by === "id" ? all : byName(all));

  test("each call of another project's key acts as if they were not there", async () => {
    node.caller = await keyOf("blue");
    const before = stateOfRed();
    for (const name of METHODS) {
      const { replies, code } = await walk(name, named(red));
      expect(code, name).toBe((await walk(name, named(nothing()))).code);
      for (const mark of Object.values(red)) expect(asText(replies), name).not.toContain(mark);
    }
    expect(stateOfRed()).toBe(before);
  });

  test("no call of its own read-only key changes them", async () => {
    node.caller = await keyOf("red", { readOnly: true });
    const before = stateOfRed();
    for (const name of METHODS) {
      const { code } = await walk(name, named(red));
      expect(code === Code.PermissionDenied, name).toBe(ACCESS[name] !== "read");
    }
    expect(stateOfRed()).toBe(before);
  });
});

// The control: with the project's own key, the walk's requests do lead to its things.
test.each(
  METHODS.filter((name) => {
    const request = asText(
      aimed(NodeAgent.method[name].input, {
        instanceId: "?",
        snapshotId: "?",
        opId: "?",
        capsuleId: "?",
      }),
    );
    return request.includes("?") && ACCESS[name] !== "admin";
  }),
)("%s tells a project's own things from those that are not there", async (name) => {
  const summary = ({ code, replies }) => [code, replies.length > 0];
  const missing = summary(await walk(name, nothing()));
  expect(summary(await walk(name))).not.toEqual(missing);
});

test("a listing that names nothing shows nothing of another project", async () => {
  const everything = async () => {
    const shown = [];
    for (const name of METHODS.filter((it) => ACCESS[it] === "read")) {
      const request = create(NodeAgent.method[name].input, { fromOldest: true, byLabel: "team" });
      shown.push(await outcomeOf(name, request));
    }
    return asText(shown);
  };
  const marks = [red.instanceId, red.snapshotId, NAME, DIGESTS[1]];
  const own = await everything();
  expect(marks.filter((it) => own.includes(it))).toEqual(marks);
  node.caller = await keyOf("blue");
  const other = await everything();
  expect(marks.filter((it) => other.includes(it))).toEqual([]);
});

test("two projects use the same names and idempotency keys side by side", async () => {
  const made = [];
  for (const project of ["green", "blue"]) {
    node.caller = await keyOf(project);
    const request = { ...node.newInstance({}, { name: NAME }), idempotencyKey: "same" };
    const operation = await node.done("createInstance", request);
    expect(operation).toMatchObject({ project, requestedBy: node.caller.name });
    expect(node.get(NAME).spec.instanceId).toBe(request.spec.instanceId);
    made.push(operation.instanceId);
  }
  node.caller = administrator("socket");
  const { instances } = await node.call("listInstances");
  expect(instances.map(({ spec }) => spec.instanceId).sort()).toEqual(
    [red.instanceId, ...made].sort(),
  );
  node.caller = administrator("socket", "red");
  expect(node.get(NAME).spec.instanceId).toBe(red.instanceId);
});

describe.each([
  ["a port of the host", { allowHostPorts: [22] }],
  ["a private range", { allowNets: ["192.168.1.0/24"] }],
  ["every range", { allowNets: ["0.0.0.0/0"] }],
  ["a sibling", { allowNets: ["10.0.0.5"] }],
])("opening %s", (_, network) => {
  const requests = () => {
    const fork = { source: red.instanceId, targetInstanceId: newId(), network };
    return [
      ["createInstance", node.newInstance({ network })],
      ["runInstance", { source: { case: "create", value: node.newInstance({ network }) } }],
      ["runInstance", { source: { case: "fork", value: { ...fork, targetInstanceId: newId() } } }],
      ["forkInstance", fork],
      ["updateInstance", { instanceId: red.instanceId, network }],
    ];
  };

  test("takes a grant, in each call that has a network", async () => {
    for (const [name, request] of requests())
      expect(await node.refusal(name, request)).toContain("--grant private-network");
    node.caller = await keyOf("red", { grants: [Grant.PRIVATE_NETWORK] });
    for (const [name, request] of requests())
      expect(await node.refusal(name, request)).not.toContain("--grant");
  });
});

test.each(["oci:/root/image:tag", "docker-archive:/root/a.tar", "docker-daemon:app:1"])(
  "%s takes a grant",
  async (image) => {
    const template = { oci: { image, digest: DIGESTS[0] } };
    node.caller = await keyOf("blue");
    expect(await node.refusal("pullImage", { image })).toContain("--grant host-paths");
    const creating = node.newInstance({ template });
    expect(await node.refusal("createInstance", creating)).toContain("--grant host-paths");
    node.caller = await keyOf("blue", { grants: [Grant.HOST_PATHS] });
    await node.done("pullImage", { image });
  },
);

test("a host folder is for callers on the socket, in each call that has mounts", async () => {
  const mounts = [{ source: { case: "hostPath", value: "/" }, path: "/host" }];
  const run = () => ({ source: { case: "create", value: node.newInstance({ mounts }) } });
  const fork = () => ({ source: red.instanceId, targetInstanceId: newId(), mounts });
  const requests = () => [
    ["createInstance", node.newInstance({ mounts })],
    ["runInstance", run()],
    ["buildTemplate", { template: { name: "t" }, run: run() }],
    ["forkInstance", fork()],
    ["runInstance", { source: { case: "fork", value: fork() } }],
  ];
  const granted = await keyOf("red", { grants: [Grant.HOST_PATHS] });
  for (node.caller of [granted, administrator("token", "red")]) {
    for (const [name, request] of requests())
      expect(await node.refusal(name, request)).toContain("unix socket");
  }
  node.caller = administrator("socket", "red");
  await node.done("createTemplate", { name: "mounted", source: await node.run({ mounts }) });
  node.caller = granted;
  const inheriting = { source: "mounted", targetInstanceId: newId() };
  expect(await node.refusal("forkInstance", inheriting)).toContain("unix socket");
});

test("a runtime without walls takes a grant", async () => {
  const { runtimes } = node.parts.sandboxes;
  const unwalled = runtimes.at(-1);
  unwalled.capabilities = { ...unwalled.capabilities, nodeNetwork: false };
  const creating = node.newInstance({ runtime: unwalled.name });
  expect(await node.refusal("createInstance", creating)).toContain("--grant unwalled-runtimes");
  node.caller = await keyOf("red", { grants: [Grant.UNWALLED_RUNTIMES] });
  await node.done("createInstance", creating);
});

test.each(["expires", "is revoked"])("a key that %s ends its streams too", async (how) => {
  const expiresAt = timestampFromMs(node.world.clock.now() + 60_000);
  const { token } = await node.as(administrator("token"), () =>
    node.call("createKey", { key: { name: "brief", project: "red", expiresAt } }),
  );
  node.caller = node.parts.keys.callerWith(token);
  const request = create(NodeAgent.method.watchEvents.input);
  let hasEnded = false;
  void (async () => {
    for await (const _ of node.open("watchEvents", request));
  })()
    .catch(() => {})
    .then(() => (hasEnded = true));
  await node.pass(30_000);
  expect(hasEnded).toBe(false);
  if (how === "expires") await node.pass(31_000);
  else
    await node.as(administrator("token", "red"), () => node.call("deleteKey", { name: "brief" }));
  await node.pass(10);
  expect([hasEnded, node.parts.keys.callerWith(token)]).toEqual([true, undefined]);
});

test("lifting an administrator's denial inside an opened range takes the grant", async () => {
  const { instanceId } = red;
  const network = {
    allowNets: ["192.168.0.0/16", "203.0.113.0/24"],
    denyNets: ["192.168.5.0/24", "203.0.113.7"],
  };
  await node.as(administrator("token"), () => node.call("updateInstance", { instanceId, network }));
  for (const change of [
    { removeRules: ["192.168.5.0/24"] },
    { networkMask: { paths: ["deny_nets"] } },
  ]) {
    expect(await node.refusal("updateInstance", { instanceId, ...change })).toContain("--grant");
    const fork = { source: instanceId, targetInstanceId: newId(), ...change };
    expect(await node.refusal("forkInstance", fork)).toContain("--grant");
  }
  await node.call("updateInstance", { instanceId, removeRules: ["203.0.113.7"] });
});

test("a start that the node makes itself fetches the image with its creator's rights", async () => {
  node.caller = await keyOf("blue");
  const request = node.newInstance();
  const { instanceId } = request.spec;
  await node.whileBroken(/^pull /, () => node.attempt("createInstance", request));
  await node.stop(instanceId);
  const pull = vi.spyOn(node.parts.images, "pull");
  await node.call("setWake", {
    instanceId,
    wakeAt: timestampFromMs(node.world.clock.now() + 1000),
  });
  await node.untilState(instanceId, "RUNNING");
  expect(pull.mock.calls).toMatchObject([
    ["app", { isAnonymous: true, claimant: { project: "blue" } }],
  ]);
});

test("a read-only key wakes nothing", async () => {
  await node.update(red.instanceId, { wakeOnUse: true });
  await node.pause(red.instanceId);
  await node.as(await keyOf("red", { readOnly: true }), () => walk("statPath"));
  expect(node.stateOf(red.instanceId)).toBe("PAUSED");
  await walk("statPath");
  expect(node.stateOf(red.instanceId)).toBe("RUNNING");
});

test("a drain is of the whole node, and no key reads what a collection has removed", async () => {
  node.caller = administrator("token", "blue");
  await node.call("drainNode");
  expect(node.stateOf(red.instanceId)).toBe("PAUSED");
  node.caller = administrator("token");
  const { opId } = await node.done("collectGarbage");
  node.caller = await keyOf("default");
  await expect(node.call("getOperation", { opId })).rejects.toMatchObject({ code: Code.NotFound });
});
