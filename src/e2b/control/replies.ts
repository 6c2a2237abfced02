import { timestampDate } from "@bufbuild/protobuf/wkt";
import { required } from "../../core/required.js";
import { type Instance, PortAccess, TtlAction } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "../adapter.js";
import { idOf, labelOf, metadataOf, stateOf } from "../sandbox.js";
import { egressInfo } from "./network.js";
import { endMsOf } from "./timeouts.js";

/** The SDKs offer a feature only from some version of envd on. This one has all that they know. */
const ENVD_VERSION = "0.6.4";

/** What a client needs to use a sandbox. */
export function connectionTo({ endpoints, tokens }: Adapter, sandbox: Instance) {
  const id = idOf(sandbox);
  return {
    ...identityOf(sandbox),
    domain: endpoints.origin.host,
    envdAccessToken: tokens.of(id),
    trafficAccessToken: isPublic(sandbox)
      ? null
      : endpoints.tokenOf(id.toUpperCase(), sandbox.project),
  };
}

export function infoOf({ endpoints }: Adapter, sandbox: Instance) {
  const { resources, policy, spec } = sandbox;
  const httpsPorts = policy?.ports.filter((it) => it.usesTls).map(({ port }) => port);
  return {
    ...identityOf(sandbox),
    domain: endpoints.origin.host,
    state: stateOf(sandbox),
    metadata: metadataOf(sandbox),
    startedAt: startOf(sandbox),
    endAt: new Date(endMsOf(sandbox)),
    // A paused sandbox is kept until it is killed.
    pausedRetentionSeconds: null,
    expiresAt: null,
    cpuCount: resources?.vcpu,
    memoryMB: Number(resources?.memMib),
    diskSizeMB: Number(resources?.diskMib),
    allowInternetAccess: !spec?.network?.none,
    network: {
      ...egressInfo(spec?.network),
      allowPublicTraffic: isPublic(sandbox),
      maskRequestHost: policy?.hostHeader || undefined,
      httpsPorts: httpsPorts?.length ? httpsPorts : undefined,
    },
    volumeMounts: spec?.mounts.map(({ source, path }) => ({ name: source.value, path })),
    lifecycle: {
      onTimeout: policy?.ttlAction === TtlAction.DESTROY ? "kill" : "pause",
      autoResume: policy?.wakeOnUse,
    },
  };
}

export function snapshotInfo(name: string) {
  return { snapshotID: name, names: [name] };
}

export function startOf({ createdAt }: Instance): Date {
  return timestampDate(required(createdAt, "an instance's time of creation"));
}

function identityOf(sandbox: Instance) {
  return {
    sandboxID: idOf(sandbox),
    templateID: labelOf(sandbox, "template"),
    clientID: "barista",
    envdVersion: ENVD_VERSION,
  };
}

function isPublic({ policy }: Instance): boolean {
  return policy?.ports.find(({ port }) => port === 0)?.access === PortAccess.PUBLIC;
}
