// The three ways to a new sandbox: from an image, from a template, and from another sandbox.
import { createHash } from "node:crypto";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { perform } from "../../client/operations.js";
import { newId } from "../../core/ids.js";
import { isUp } from "../../core/states.js";
import {
  type Instance,
  PortAccess,
  SnapshotKind,
  type Template,
  TtlAction,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "../adapter.js";
import { findTemplate } from "../builds/names.js";
import { refusal } from "../errors.js";
import { allSandboxes, findSandbox, idOf, LABELS, labelOf } from "../sandbox.js";
import { getSandbox, kill } from "./lifecycle.js";
import { EGRESS_FIELDS, networkFor } from "./network.js";
import type { CreateBody } from "./requests.js";
import { isSnapshot, resolveImage } from "./templates.js";
import { setTimeoutOf } from "./timeouts.js";

const START_LIMIT_MS = 600_000;
/** The fields of its policy that a fork does not inherit. */
const LIFECYCLE_FIELDS = [
  "ttl_seconds",
  "ttl_action",
  "deadline",
  "deadline_action",
  "wake_on_use",
];

/** A repeat under the same key gives the same sandbox, for as long as that exists. */
export function createOnce(adapter: Adapter, body: CreateBody, key: string, signal: AbortSignal) {
  if (!key) return create(adapter, body, "", signal);
  const request = `${key} ${createHash("sha256").update(JSON.stringify(body)).digest("hex")}`;
  return adapter.turns.take(`key ${key}`, async () => {
    const earlier = (await allSandboxes(adapter)).find(
      // One without a TTL is left from a create that did not finish.
      (it) => labelOf(it, "request").startsWith(`${key} `) && it.policy?.ttlSeconds,
    );
    if (!earlier) return create(adapter, body, request, signal);
    if (labelOf(earlier, "request") === request) return earlier;
    const message = `The idempotency key "${key}" was used for a different request. Use a new key.`;
    throw refusal(Code.AlreadyExists, message);
  });
}

async function create(adapter: Adapter, body: CreateBody, request: string, signal: AbortSignal) {
  const { connection } = adapter;
  const { templateID } = body;
  const template = await findTemplate(adapter, templateID);
  const oci = template ? undefined : await resolveImage(adapter, templateID);
  // A first pull may take longer than the client waits.
  signal.throwIfAborted();

  const { instanceId, ...own } = newIdentity();
  const labels = {
    [LABELS.template]: templateID,
    [LABELS.metadata]: JSON.stringify(body.metadata ?? {}),
    [LABELS.request]: request,
    ...own.labels,
  };
  const env = { E2B_SANDBOX: "true", E2B_TEMPLATE_ID: templateID, ...body.envVars, ...own.env };
  const network = await networkFor(adapter, {
    ...body.network,
    allow_internet_access: body.allow_internet_access,
  });
  const mounts = body.volumeMounts?.map(({ name, path }) => ({
    path,
    source: { case: "volume", value: name } as const,
  }));
  const policy = policyFor(body);
  const resources = { vcpu: body.cpuCount, memMib: BigInt(body.memoryMB ?? 0) };
  const spec = {
    instanceId,
    template: { oci },
    process: { env, staysUp: true },
    labels,
    network,
    mounts,
    resources,
  };
  const fork = { targetInstanceId: instanceId, labels, env, network, policy, mounts, resources };
  const launching = template
    ? perform(connection, "forkInstance", { ...fork, ...takenFrom(template, body) })
    : perform(connection, "createInstance", { spec, policy }).then(() =>
        perform(connection, "startInstance", { instanceId }),
      );
  return finishLaunch(adapter, instanceId, body.timeout, launching);
}

/** Each fork succeeds or fails on its own. */
export async function fork(adapter: Adapter, parent: Instance, count: number, timeout: number) {
  const { ttlAction, wakeOnUse } = parent.policy ?? {};
  const first = newIdentity();
  const targets = [first, ...Array.from({ length: count - 1 }, newIdentity)];
  const { instanceId: targetInstanceId, labels, env } = first;
  const request = {
    sourceInstanceId: idOf(parent),
    requireMemory: isUp(parent.state),
    labels: { ...labels, [LABELS.request]: "" },
    policy: { ttlAction, wakeOnUse, ...startDeadline() },
    policyMask: { paths: LIFECYCLE_FIELDS },
    ...(count > 1 ? { count, targets } : { targetInstanceId, env }),
  };
  const forking = perform(adapter.connection, "forkInstance", request);
  async function untilRunning(id: string): Promise<void> {
    try {
      await forking;
    } catch (error) {
      // The operation fails if any of its forks does.
      const made = await findSandbox(adapter, id);
      if (!made || !isUp(made.state)) throw error;
    }
  }
  return Promise.allSettled(
    targets.map(({ instanceId: id }) => finishLaunch(adapter, id, timeout, untilRunning(id))),
  );
}

/** What a new sandbox has of its own, whatever it is made from. */
function newIdentity() {
  const id = newId().toLowerCase();
  return { instanceId: id, labels: { [LABELS.sandbox]: id }, env: { E2B_SANDBOX_ID: id } };
}

/** The timeout is set once the sandbox runs. This removes one that the node's stop left without it. */
function startDeadline() {
  return {
    deadline: timestampFromMs(Date.now() + START_LIMIT_MS),
    deadlineAction: TtlAction.DESTROY,
  };
}

function policyFor({ autoPause, autoPauseMemory, autoResume, network }: CreateBody) {
  const pauseAction = autoPauseMemory === false ? TtlAction.STOP : TtlAction.PAUSE;
  const access = network?.allowPublicTraffic === false ? PortAccess.PRIVATE : PortAccess.PUBLIC;
  return {
    ttlAction: autoPause ? pauseAction : TtlAction.DESTROY,
    ports: [0, ...new Set(network?.httpsPorts)].map((port) => ({
      port,
      access,
      neverWakes: !autoResume?.enabled,
      usesTls: port > 0,
    })),
    hostHeader: network?.maskRequestHost,
    wakeOnUse: autoResume?.enabled,
    ...startDeadline(),
  };
}

/** The part of a fork's request that says what the sandbox inherits from its template. */
function takenFrom(template: Template, body: CreateBody) {
  const { allowPublicTraffic, httpsPorts, maskRequestHost, ...egress } = body.network ?? {};
  const keepsAccess = isSnapshot(template) && allowPublicTraffic === undefined && !httpsPorts;
  const policyFields = [
    ...LIFECYCLE_FIELDS,
    ...(keepsAccess ? [] : ["ports"]),
    ...(maskRequestHost ? ["host_header"] : []),
  ];
  const keepsInternet = body.allow_internet_access === undefined;
  const hasRules = Object.keys(egress).length > 0;
  // What an administrator has closed to a template stays closed to rules alone.
  const replaced = hasRules && isSnapshot(template) ? EGRESS_FIELDS : keepsInternet ? [] : ["none"];
  return {
    sourceSnapshotId: template.snapshot?.snapshotId,
    requireMemory: template.snapshot?.kind === SnapshotKind.MEMORY_AND_DISK,
    staysUp: true,
    policyMask: { paths: policyFields },
    portChanges: [{ port: 0, neverWakes: !body.autoResume?.enabled }],
    // The API key opens neither the host nor a private range, even if the template's instance had them.
    networkMask: { paths: ["allow_host_ports", "allow_nets", ...replaced] },
  };
}

/** Starts the timeout once the sandbox runs. A failure leaves nothing behind. */
async function finishLaunch(
  adapter: Adapter,
  id: string,
  timeout: number,
  launching: Promise<unknown>,
): Promise<Instance> {
  try {
    await launching;
    adapter.tokens.clearCache();
    return await setTimeoutOf(adapter, await getSandbox(adapter, id), timeout);
  } catch (caught) {
    await kill(adapter, id).catch(() => {});
    throw caught;
  }
}
