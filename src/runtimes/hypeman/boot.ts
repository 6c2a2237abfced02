import { create } from "@bufbuild/protobuf";
import { guestCommand } from "../../bundles/index.js";
import { BaristaError } from "../../core/errors.js";
import { GUEST_BOOT_DIR, GUEST_BUNDLE_DIR } from "../../core/guest-layout.js";
import { Kernel, TlsIdentitySchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { untilAgentListens } from "../connect.js";
import { vmMemoryMib } from "../limits.js";
import type { Sandbox } from "../runtime.js";
import { hasStatus } from "./api.js";
import type { Components } from "./components.js";
import { INSTANCE_TAG } from "./owner.js";
import { AS_RUNNING } from "./records.js";
import { isInStandby, isUp, type Vm, vmIsGone } from "./vms.js";

const BUNDLE_TAG = "barista.bundle";

/** The daemon cannot boot a VM that is in Standby, so its memory is dropped. */
export async function prepareBoot(components: Components, instanceId: string, signal: AbortSignal) {
  const { records, vms, copies } = components;
  const vm = await vms.settled(instanceId, signal);
  if (!isInStandby(vm) && !(await records.get(instanceId)).isDroppingMemory) return;
  if (await copies.dropMemory(vm, instanceId, signal)) return;
  await records.change(instanceId, { vmId: undefined, lostDisk: true });
  await vms.delete(await vms.list(instanceId));
}

/** Boots the instance's VM, which the first boot makes, and returns how that falls short. */
export async function boot(
  components: Components,
  sandbox: Sandbox,
  imageEnv: Record<string, string>,
  signal: AbortSignal,
): Promise<string | undefined> {
  const { records, vms } = components;
  const { instanceId } = sandbox;
  let vm = await vms.settled(instanceId, signal);
  const { vmId, lostDisk } = await records.get(instanceId);
  if (vmId && !vm) throw vmIsGone();

  try {
    if (!vm) await createVm(components, sandbox, imageEnv, signal);
    else if (vm.state === "Stopped") await vms.request(vm, "start");
    vm = await awaitAgent(components, sandbox, signal);
  } catch (error) {
    // The daemon keeps a VM that did not boot. One that never ran has nothing to lose.
    if (!vmId) await removeVm(components, instanceId).catch(() => {});
    throw hasStatus(error, 409)
      ? new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, `${error.message} Make room there.`)
      : error;
  }
  await records.change(instanceId, { vmId: vm.id, ...AS_RUNNING });
  if (!vmId) await vms.deleteDuplicates();

  if (lostDisk) {
    return "hypeman cannot boot a VM from Standby and made no snapshot of it, so the instance has a new VM and its disk is lost";
  }
  if (vm.tags[BUNDLE_TAG] === sandbox.bundleRef) return undefined;
  return "the instance keeps the guest agent and the hypervisor of its first boot, because hypeman cannot change those of a VM and keep its disk";
}

export async function removeVm({ vms, volumes }: Components, instanceId: string): Promise<void> {
  await vms.delete(await vms.list(instanceId));
  await volumes.removeCredentials(instanceId);
}

async function createVm(
  { owner, records, vms, volumes, bundles }: Components,
  { instanceId, bundleRef, bootstrap, resources }: Sandbox,
  imageEnv: Record<string, string>,
  signal: AbortSignal,
): Promise<void> {
  const { identities, image } = await records.get(instanceId);
  const tls = create(TlsIdentitySchema, identities.guest);
  const secrets = { ...bootstrap, tls, kernel: Kernel.OWN, memoryMib: resources.memMib };
  const mounts = {
    [GUEST_BUNDLE_DIR]: await volumes.agent(bundleRef, bundles.path(bundleRef), signal),
    [GUEST_BOOT_DIR]: await volumes.credentials(instanceId, secrets, signal),
  };
  const { argv, env } = await guestCommand(bundles.path(bundleRef));
  // The daemon gives the entrypoint the image's variables, and those are not meant for the agent.
  const blanked = Object.keys(imageEnv).flatMap((name) => (name === "PATH" ? [] : [[name, ""]]));
  const json = {
    name: owner.name(instanceId),
    tags: owner.tags({ [INSTANCE_TAG]: instanceId, [BUNDLE_TAG]: bundleRef }),
    image,
    hypervisor: owner.api.settings.hypervisor,
    size: `${vmMemoryMib(resources)}MB`,
    vcpus: resources.vcpu,
    overlay_size: `${resources.diskMib}MB`,
    entrypoint: argv,
    // Otherwise the image's own would be appended.
    cmd: [],
    // Process 1 is the daemon's.
    env: { ...Object.fromEntries(blanked), ...env, TINI_SUBREAPER: "1" },
    volumes: Object.entries(mounts).map(([mount_path, volume_id]) => ({
      volume_id,
      mount_path,
      readonly: true,
    })),
    skip_kernel_headers: true,
  };
  // This is not cut short by a cancel, since the VM would then appear after its destroy.
  await owner.api.send("/instances", { method: "POST", json }).catch(async (error) => {
    // Only the reply may have been lost, or the node before this one may have asked too.
    if (!isUp(await vms.find(instanceId))) throw error;
  });
}

async function awaitAgent({ vms }: Components, sandbox: Sandbox, signal: AbortSignal): Promise<Vm> {
  const { instanceId, bootstrap } = sandbox;
  let vm = await vms.existing(instanceId, signal);
  const addressWhileUp = async () => {
    vm = await vms.existing(instanceId, signal);
    return isUp(vm) ? (vm.network?.ip ?? undefined) : undefined;
  };
  if (await untilAgentListens(addressWhileUp, bootstrap.port, signal)) return vm;
  throw new Error(
    isUp(vm)
      ? `The guest agent does not answer at ${vm.network?.ip}. Run the node on a host that reaches hypeman's VMs.`
      : `The guest did not boot: ${vm.exit_message || `it ended with ${vm.exit_code ?? "no exit code"}`}. hypeman's log may say why.`,
  );
}
