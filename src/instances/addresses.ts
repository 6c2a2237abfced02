import { BaristaError } from "../core/errors.js";
import { Remediable } from "../engine/remedy.js";
import { ErrorReason, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../journal/queries.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import { INNER_ADDRESS } from "../network/inner-addresses.js";
import type { Network } from "../network/network.js";
import { isRestricted, mediationOf, networkOf } from "../network/policy.js";
import { Range } from "../network/range.js";
import type { Mediator } from "./mediator.js";
import type { Sandboxes } from "./sandboxes.js";
import type { Standbys } from "./standbys.js";
import type { Engine } from "./verb.js";

/** How many sleepers are considered. Few of them have a reason to keep their address. */
const CANDIDATES = 256;

/** Gives instances their addresses on the node's network, and the firewall their openings. */
export class Addresses {
  constructor(
    private readonly read: Queries,
    /** Absent if no runtime has the `nodeNetwork` capability. */
    private readonly network:
      | Pick<Network, "subnet" | "allow" | "regroup" | "recheckConnections">
      | undefined,
    private readonly mediator: Mediator,
    private readonly sandboxes: Sandboxes,
    private readonly engine: Pick<Engine, "isBusy">,
    private readonly standbys: Standbys,
  ) {}

  /**
   * Gives an address to an instance that is about to have a sandbox, unless it has one. When the subnet
   * is full, a sleeping instance gives up its own. So the subnet limits only those that run.
   */
  assign(tx: Transaction, record: InstanceRecord): void {
    const subnet = this.network?.subnet;
    if (!subnet || record.address || !this.sandboxes.runtimeOf(record).capabilities.nodeNetwork)
      return;
    record.addressIsNew = true;
    record.guestAddress ||= INNER_ADDRESS;
    if (this.read.countAddresses() < subnet.capacity) {
      record.address = subnet.allocate((address) => this.read.addressIsTaken(address));
      return;
    }
    // An opening to one sibling must not come to lead to another.
    const allowed = this.read
      .instancesWithOpenings()
      .flatMap(({ instance }) => instance.spec.network?.allowNets ?? [])
      .map(Range.parse)
      .filter((range) => !range.holds(subnet.range));
    const candidates = this.read
      .restingWithAddress(CANDIDATES)
      .filter(({ address }) => !allowed.some((range) => range.holds(Range.parse(address))));
    const sleeper = candidates.find(
      (it) => !this.#isInUse(it) && !this.sandboxes.isUnreleased(idOf(it)),
    );
    if (!sleeper) {
      const message = `All ${subnet.capacity} addresses of ${subnet.cidr} belong to instances that run or have FAILED. Pause or stop one.`;
      const reason = ErrorReason.RESOURCES_EXHAUSTED;
      // A pause that has just ended, or has kept its sandbox, still has the link of its address.
      const paused = candidates.find(
        (it) => it.instance.state === InstanceState.PAUSED && this.#isInUse(it),
      );
      if (!paused) throw new BaristaError(reason, message);
      throw new Remediable(reason, message, () => this.standbys.dropAll([idOf(paused)]));
    }
    record.address = sleeper.address;
    tx.edit(idOf(sleeper)).address = "";
  }

  #isInUse(record: InstanceRecord): boolean {
    return this.engine.isBusy(idOf(record)) || !!this.standbys.of(idOf(record));
  }

  /** Makes the rules of the firewall and of the egress proxy those of the instances that have an address. */
  async updateFirewall(): Promise<void> {
    await this.mediator.updateProxy();
    await this.network?.allow(() =>
      this.read
        .instancesWithOpenings()
        .filter(({ address }) => address)
        .map(({ address, instance: { spec } }) => ({
          address,
          policy: networkOf(spec),
          mediation: mediationOf(spec),
        })),
    );
  }

  /** Likewise, after a change to the network of an instance that may have a sandbox. */
  async applyNetworkOf(record: InstanceRecord): Promise<void> {
    const { network } = this;
    if (!network || !record.address) return;
    // A restricted link without a grant reaches nothing, and that moment would reset allowed connections.
    if (!isRestricted(record.instance.spec)) await network.regroup(record);
    await this.updateFirewall();
    if (await network.regroup(record)) await network.recheckConnections(record);
  }
}
