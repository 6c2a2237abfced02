import { z } from "zod";
import { BaristaError } from "../../core/errors.js";
import { isUlid } from "../../core/ids.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { hasStatus, ifPresent, path } from "./api.js";
import { INSTANCE_TAG, type Owner, taggedSchema } from "./owner.js";
import { pollFor } from "./poll.js";
import type { Records } from "./records.js";

const SETTLE_TIMEOUT_MS = 5 * 60_000;
/** A VM also passes through the states of a defunct one as its hypervisor starts or ends. */
const DEFUNCT_TIMEOUT_MS = 5000;
/** From the most active to the least. */
const STATES = ["Running", "Initializing", "Paused", "Created", "Standby", "Stopped"];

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

/** Its guest has ended, and the daemon has not cleaned up. The only request that it accepts is a delete. */
function isDefunct(vm: Vm | undefined): boolean {
  const isHypervisorDead =
    vm?.state === "Unknown" && /connection refused/.test(vm.state_error ?? "");
  return isHypervisorDead || vm?.state === "Shutdown";
}

/** Whether the VM runs, is on its way there or from there, or may do so for all the daemon knows. */
export function isUp(vm: Vm | undefined): boolean {
  return !!vm && !isInStandby(vm) && vm.state !== "Stopped" && !isDefunct(vm);
}

const isSettled = (vm: Vm | undefined) =>
  !vm || vm.state === "Running" || vm.state === "Stopped" || isInStandby(vm);

/** Finds the VMs of this node's instances, and takes them from state to state. */
export class Vms {
  constructor(
    private readonly owner: Owner,
    private readonly records: Records,
  ) {}

  /** All of the node's VMs, or those of one instance, which may have duplicates. */
  list(instanceId?: string): Promise<Vm[]> {
    const tags = instanceId === undefined ? undefined : { [INSTANCE_TAG]: instanceId };
    return this.owner.list(vmSchema, "/instances", tags);
  }

  /** The VM that has run, or else the most active. */
  async find(instanceId: string): Promise<Vm | undefined> {
    const { vmId } = (await this.records.find(instanceId)) ?? {};
    if (vmId) return ifPresent(this.owner.api.read(vmSchema, path`/instances/${vmId}`));
    const all = await this.list(instanceId);
    return STATES.flatMap((state) => all.filter((vm) => vm.state === state))[0] ?? all[0];
  }

  /** The VM once it is Running, Stopped or in Standby. */
  async settled(instanceId: string, signal?: AbortSignal): Promise<Vm | undefined> {
    const read = () => this.find(instanceId);
    const past = () => pollFor(read, (vm) => !isDefunct(vm), DEFUNCT_TIMEOUT_MS, signal);
    const vm = await pollFor(
      past,
      (it) => isSettled(it) || isDefunct(it),
      SETTLE_TIMEOUT_MS,
      signal,
    );
    if (vm && !isSettled(vm)) throw this.stuck(vm);
    return vm;
  }

  stuck(vm: Vm): BaristaError {
    const advice = isDefunct(vm)
      ? "Its disk is whole. On that host, end the VM's hypervisor if it is left and delete the hypervisor's socket in the VM's folder, and then try again."
      : "Look into it there.";
    const cause = vm.state_error ? ` (${vm.state_error})` : "";
    return this.owner.api.unavailable(`has VM ${vm.id} stuck in ${vm.state}${cause}. ${advice}`);
  }

  /** Like `settled`, for an instance that cannot do without its VM. */
  async existing(instanceId: string, signal?: AbortSignal): Promise<Vm> {
    return (await this.settled(instanceId, signal)) ?? Promise.reject(vmIsGone());
  }

  /** A conflict means that an earlier call has moved the VM on, which the caller sees when it next reads it. */
  async request(vm: Vm, verb: "start" | "stop" | "standby" | "restore"): Promise<void> {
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
      await this.request(vm, "stop");
      return this.find(instanceId);
    };
    const vm = await pollFor(stopIfAble, (it) => !isUp(it), SETTLE_TIMEOUT_MS);
    if (vm && isUp(vm)) throw this.stuck(vm);
  }

  /** A create that was sent twice makes two VMs. The one that the node has seen run stays. */
  async deleteDuplicates(): Promise<void> {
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
  return hasStatus(error, 409) && error.code === "invalid_state";
}

export function vmIsGone(): BaristaError {
  const message =
    "hypeman no longer has the instance's VM, and so its disk. Check HYPEMAN_BASE_URL, or destroy the instance.";
  return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
}
