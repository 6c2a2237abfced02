import { messageOf } from "../core/errors.js";
import { HOLDING_STATES } from "../core/states.js";
import type { Egress, InstanceRules } from "../egress/egress.js";
import type { NetworkPolicy } from "../gen/barista/node/v1alpha1/network_pb.js";
import { EventType } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import { INNER_ADDRESS } from "../network/inner-addresses.js";
import { mediationOf, networkOf } from "../network/policy.js";
import { changesHeaders, secretsIn, secretsNamedBy } from "../network/secret-rules.js";
import type { SecretStore } from "../projects/secret-store.js";

/** Keeps the egress proxy in step with the instances and their secrets. */
export class Mediator {
  #lastFailure = "";
  /** The instances that the proxy was last given. */
  #known = new Set<string>();

  constructor(
    private readonly journal: Journal,
    private readonly secrets: SecretStore,
    /** Absent if no runtime has the `egressControl` capability. */
    private readonly egress: Pick<Egress, "apply" | "cut"> | undefined,
  ) {
    journal.on("event", ({ type, state, instanceId }) => {
      if (type === EventType.STATE_CHANGED && !HOLDING_STATES.includes(state))
        egress?.cut(instanceId);
    });
  }

  async updateProxy(): Promise<void> {
    await this.egress?.apply(() => this.#rules());
  }

  async #rules(): Promise<InstanceRules[]> {
    const all: InstanceRules[] = [];
    for (const record of this.#instances()) {
      const { address, instance } = record;
      const network = networkOf(instance.spec);
      const secrets: NonNullable<InstanceRules["secrets"]> = {};
      for (const name of secretsNamedBy(network)) {
        const secret = await this.secrets
          .open(instance.project, name)
          .catch((error) => this.#report(error));
        if (!secret) continue;
        const rules = network.headers.filter((rule) => secretsIn(rule).includes(name));
        const domains = secret.followsRules ? rules.map(({ domain }) => domain) : secret.domains;
        secrets[name] = { value: secret.value, domains };
      }
      all.push({ instanceId: idOf(record), address, network, secrets });
    }
    return all;
  }

  /** One that no longer needs the proxy stays while it runs, for the connections that it has there. */
  #instances(): InstanceRecord[] {
    const { read } = this.journal;
    const mediated = read.instancesWithOpenings().filter((it) => mediationOf(it.instance.spec));
    for (const record of mediated) this.#known.delete(idOf(record));
    const former = [...this.#known]
      .flatMap((id) => read.findInstance(id) ?? [])
      .filter(({ instance }) => HOLDING_STATES.includes(instance.state));
    const all = [...mediated, ...former].filter(({ address }) => address);
    this.#known = new Set(all.map(idOf));
    return all;
  }

  /** The instances' other rules still hold, and their sessions go on. */
  #report(error: unknown): undefined {
    const failure = messageOf(error);
    if (failure !== this.#lastFailure)
      this.journal.degrade("", `requests go out without their secrets: ${failure}`).catch(() => {});
    this.#lastFailure = failure;
  }
}

/** The agent that release 0.1.0 booted cannot be given an authority. */
export function reportIfUntrusting(
  tx: Transaction,
  record: InstanceRecord,
  given: NetworkPolicy | undefined,
): void {
  if (!changesHeaders(given) || [INNER_ADDRESS, ""].includes(record.guestAddress)) return;
  const message =
    "its programs will not trust the egress proxy until it is stopped and started, because release 0.1.0 booted it";
  tx.emit({ type: EventType.DEGRADATION, instanceId: idOf(record), message });
}
