// What a node's own journal cannot tell it before it admits a request.
import { RESTING_STATES } from "../../core/states.js";
import type { Fleet } from "../../fleet/fleet.js";
import { NameTaken } from "../../fleet/registry.js";
import { NodeAgent } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { type InstanceRecord, idOf } from "../../journal/records.js";
import { checkQuota } from "../../projects/quotas.js";
import type { Addressee } from "./addressee.js";
import type { RoutedCall } from "./routed-call.js";

const { destroyInstance, updateInstance, setWake, importCapsule } = NodeAgent.method;

/** These change an instance's entry and start no operation. */
export const isChange = ({ method }: RoutedCall) => method === updateInstance || method === setWake;

/** Another node may take an instance at rest as etcd has it, which would undo what etcd has not heard of. */
export const mayBeTaken = ({ instance }: InstanceRecord) => RESTING_STATES.includes(instance.state);

export async function checkAgainstFleet(
  fleet: Fleet,
  call: RoutedCall,
  { newName, create, fork }: Addressee,
  record: InstanceRecord | undefined,
): Promise<void> {
  const { nodeId, journal, registry } = fleet.needs;
  const { caller, method } = call;
  if (caller.readOnly) return;
  if (record && (method === destroyInstance || (isChange(call) && mayBeTaken(record))))
    await fleet.holdings.check(idOf(record));

  const project = (method === updateInstance && record?.instance.project) || caller.project;
  const own = journal.read.of(project);
  if (newName && !own.findInstance(newName)) {
    const holder = await registry.holderOf(project, newName);
    if (holder && !fleet.holdings.find(holder)) throw new NameTaken(newName.toLowerCase(), holder);
  }

  const more = fork ? fork.count || 1 : Number(!!create || method === importCapsule);
  const limit = more > 0 && own.projects.quota().instances;
  if (!limit || journal.read.operationWithKey(call.key)) return;
  const elsewhere = await registry.countElsewhere(project, nodeId, limit);
  checkQuota(journal.read, project, "instances", more, elsewhere);
}
