import { z } from "zod";
import { BaristaError } from "../../core/errors.js";
import { isUlid } from "../../core/ids.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { ifPresent, isRefusal, path } from "./api.js";
import { INSTANCE_TAG, type Owner, taggedSchema } from "./owner.js";
import { lookUntil } from "./patience.js";
import type { Records } from "./records.js";

const SETTLE_TIMEOUT_MS = 5 * 60_000;
/** The liveliest first. */
const STATES = ["Running", "Initializing", "Paused", "Created", "Standby", "Shutdown", "Stopped"];

const vmSchema = taggedSchema.extend({
  state: z.string(),
  state_error: z.string().nullish(),
  has_snapshot: z.boolean().nullish(),
  exit_code: z.number().nullish(),
  exit_message: z.string().nullish(),
  network: z.object({ ip: z.string().nullish() }).nullish(),
});

export type Vm = z.infer<typeof vmSchema>;

/** A VM also shows Standby on its way back to Running, when its image is already used up. */
export function isInStandby(vm: Vm | undefined): boolean {
  return vm?.state === "Standby" && vm.has_snapshot === true;
}

/** Whether the VM runs, or is on its way there or from there. */
export function isUp(vm: Vm | undefined): boolean {
  return !!vm && !isInStandby(vm) && vm.state !== "Stopped" && vm.state !== "Shutdown";
}

const isSettled = (vm: Vm | undefined) =>
  !vm || vm.state === "Running" || vm.state === "Stopped" || isInStandby(vm);

/** Finds the VMs of this node's instances, and takes them from state to state. */
export class Vms {
  constructor(
    private readonly owner: Owner,
    private readonly records: Records,
  ) {}

  /** All of the node's VMs, or those of one instance, which may have twins. */
  list(instanceId?: string): Promise<Vm[]> {
    const tags = instanceId === undefined ? undefined : { [INSTANCE_TAG]: instanceId };
    return this.owner.list(vmSchema, "/instances", tags);
  }

  /** The VM that has run, or else the liveliest. It throws if the daemon cannot tell its state. */
  async find(instanceId: string): Promise<Vm | undefined> {
    const { api } = this.owner;
    const { vmId } = (await this.records.find(instanceId)) ?? {};
    const rank = ({ state }: Vm) => STATES.indexOf(state);
    const vm = vmId
      ? await ifPresent(api.read(vmSchema, path`/instances/${vmId}`))
      : (await this.list(instanceId)).sort((a, b) => rank(a) - rank(b))[0];
    if (!vm || rank(vm) >= 0) return vm;
    throw api.unavailable(
      `gives the state of VM ${vm.id} as ${vm.state} (${vm.state_error ?? "with no cause"}). Look into it there.`,
    );
  }

  /** The VM once it is Running, Stopped or in Standby. */
  async settled(instanceId: string, signal?: AbortSignal): Promise<Vm | undefined> {
    const vm = await lookUntil(() => this.find(instanceId), isSettled, SETTLE_TIMEOUT_MS, signal);
    if (isSettled(vm)) return vm;
    throw new Error(`hypeman's VM ${vm?.id} is stuck in ${vm?.state}. Look into it there.`);
  }

  /** Like `settled`, for an instance that cannot do without its VM. */
  async existing(instanceId: string, signal?: AbortSignal): Promise<Vm> {
    return (await this.settled(instanceId, signal)) ?? Promise.reject(vmIsGone());
  }

  /** A conflict means that an earlier call has moved the VM on, which the caller's next look shows. */
  async order(vm: Vm, verb: "start" | "stop" | "standby" | "restore"): Promise<void> {
    const json = verb === "start" ? {} : undefined;
    await this.owner.api
      .send(path`/instances/${vm.id}/${verb}`, { method: "POST", json })
      .catch((error) => isConflict(error) || Promise.reject(error));
  }

  /** Leaves the VM Stopped, unless it is in Standby. */
  async stop(instanceId: string): Promise<void> {
    const stopIfAble = async () => {
      const vm = await this.find(instanceId);
      if (vm?.state !== "Running" && vm?.state !== "Initializing") return vm;
      await this.order(vm, "stop");
      return this.find(instanceId);
    };
    const vm = await lookUntil(stopIfAble, (it) => !isUp(it), SETTLE_TIMEOUT_MS);
    if (isUp(vm)) throw new Error(`hypeman's VM ${vm?.id} does not stop. Look into it there.`);
  }

  /** A create that was sent twice makes two VMs. The one that the node has seen run stays. */
  async deleteTwins(): Promise<void> {
    const all = await this.list();
    const ids = new Set(all.map(({ id }) => id));
    for (const vm of all) {
      const instanceId = vm.tags[INSTANCE_TAG] ?? "";
      if (!isUlid(instanceId)) continue;
      const { vmId } = (await this.records.find(instanceId).catch(() => undefined)) ?? {};
      if (vmId && vmId !== vm.id && ids.has(vmId)) await this.delete([vm]);
    }
  }

  /** By id, because a name that two VMs share deletes neither. */
  async delete(vms: Vm[]): Promise<void> {
    for (const { id } of vms) {
      await this.owner.api.delete(path`/instances/${id}`, { graceful_shutdown: "false" });
    }
  }
}

/** The daemon gives the same status when it has no room. */
function isConflict(error: unknown): boolean {
  return isRefusal(error, 409) && error.code === "invalid_state";
}

export function vmIsGone(): BaristaError {
  const message =
    "hypeman no longer has the instance's VM, and so its disk. Check HYPEMAN_BASE_URL, or destroy the instance.";
  return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
}
