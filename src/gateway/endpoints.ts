import { createHmac } from "node:crypto";
import { notFound } from "../core/errors.js";
import { GUEST_PORT } from "../core/guest-layout.js";
import { DEFAULT_PROJECT, tokenSubject } from "../core/projects.js";
import { displayName } from "../core/states.js";
import type { PublishedPort } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type InstanceRecord, idOf } from "../journal/records.js";

const MAX_LABEL_LENGTH = 63;

/** The host name and the token under which the gateway serves each port of each instance. */
export class Endpoints {
  constructor(
    /** The gateway as its clients see it, such as http://localhost:8080. */
    readonly origin: URL,
    /** Tokens are derived from this, so none is stored, and a fork has its own. */
    private readonly key: string,
  ) {}

  of(record: InstanceRecord, port: number) {
    publishedPort(record, port);
    const { policy, project } = record.instance;
    // A host name says nothing of the project, and two projects may use one name.
    const named = project === DEFAULT_PROJECT && policy?.name && `${port}-${policy.name}`;
    const byId = `${port}-${idOf(record).toLowerCase()}`;
    const label = named && named.length <= MAX_LABEL_LENGTH ? named : byId;
    const { protocol, host } = this.origin;
    return { url: `${protocol}//${label}.${host}`, token: this.tokenOf(idOf(record), project) };
  }

  tokenOf(instanceId: string, project: string): string {
    return createHmac("sha256", this.key).update(tokenSubject(instanceId, project)).digest("hex");
  }

  /** What a Host header asks for, if it has the form PORT-INSTANCE.DOMAIN. */
  targetOf(host = ""): { port: number; instance: string } | undefined {
    const [, port, instance, domain] =
      /^(\d{1,5})-([a-z\d-]+)\.(.+?)\.?(?::\d+)?$/.exec(host.toLowerCase()) ?? [];
    return instance && domain === this.origin.hostname
      ? { port: Number(port), instance }
      : undefined;
  }
}

export const canBePublished = (port: number) => port >= 1 && port <= 65_535 && port !== GUEST_PORT;

export function findPort({ instance }: InstanceRecord, port: number): PublishedPort | undefined {
  if (!canBePublished(port)) return undefined;
  const ports = instance.policy?.ports ?? [];
  return ports.find((it) => it.port === port) ?? ports.find((it) => it.port === 0);
}

export function publishedPort(record: InstanceRecord, port: number): PublishedPort {
  const published = findPort(record, port);
  if (published) return published;
  if (!canBePublished(port)) {
    throw notFound(`Port ${port} cannot be published. Use 1 to 65535, apart from ${GUEST_PORT}.`);
  }
  throw notFound(
    `Port ${port} of ${displayName(record.instance)} is not published. Publish it with "barista update INSTANCE -p ${port}".`,
  );
}
