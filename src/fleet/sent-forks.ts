// Where the forks went whose requests name no instance by which a repeat could find its node.
import { hash } from "node:crypto";
import type { Etcd } from "./etcd.js";

const KEPT_SECONDS = 24 * 3600;

const keyOf = (idempotencyKey: string) => `placements/${hash("sha256", idempotencyKey)}`;

export class SentForks {
  constructor(private readonly etcd: Etcd) {}

  async find(idempotencyKey: string): Promise<string | undefined> {
    const [pair] = await this.etcd.get([keyOf(idempotencyKey)]);
    return pair && Buffer.from(pair.value).toString();
  }

  async note(idempotencyKey: string, nodeId: string): Promise<void> {
    const lease = await this.etcd.grantLease(KEPT_SECONDS);
    await this.etcd.commit([], [[keyOf(idempotencyKey), Buffer.from(nodeId), lease]]);
  }
}
