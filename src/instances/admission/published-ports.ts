import { create } from "@bufbuild/protobuf";
import { invalid } from "../../core/errors.js";
import { GUEST_PORT } from "../../core/guest-layout.js";
import type { PortChange, PublishedPort } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { PortAccess, PublishedPortSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";

const MAX_PORTS = 256;
/** The entry with this number serves every port that has none of its own. */
const EVERY_PORT = 0;

export function checkPorts(ports: PublishedPort[]): void {
  if (ports.length > MAX_PORTS) throw invalid(`Publish at most ${MAX_PORTS} ports.`);
  const seen = new Set<number>();
  for (const { port, access } of ports) {
    if (port > 65_535) throw invalid(`${port} is not a port. Give one from 1 to 65535.`);
    if (port === GUEST_PORT) throw invalid(`Port ${port} is the guest agent's. Use another.`);
    if (!(access in PortAccess)) throw invalid(`The access ${access} is not known.`);
    if (seen.has(port)) throw invalid(`Port ${port} is published twice. Name it once.`);
    seen.add(port);
  }
}

/** The ports once the changes are made. A port or a setting that none of them names stays. */
export function changePorts(earlier: PublishedPort[], changes: PortChange[]): PublishedPort[] {
  const ports = new Map(earlier.map((it) => [it.port, it]));
  for (const { port, unpublish, access, neverWakes } of changes) {
    const before = ports.get(port) ?? ports.get(EVERY_PORT);
    if (!unpublish) {
      const settings = {
        access: access ?? before?.access,
        neverWakes: neverWakes ?? before?.neverWakes,
        usesTls: before?.usesTls,
      };
      ports.set(port, create(PublishedPortSchema, { port, ...settings }));
    } else if (port !== EVERY_PORT && ports.has(EVERY_PORT)) {
      // The port would go on being served, and perhaps to more callers than before.
      throw invalid(`Every port is published, and so is ${port}. Unpublish all of them.`);
    } else {
      ports.delete(port);
    }
  }
  const changed = [...ports.values()];
  checkPorts(changed);
  return changed;
}
