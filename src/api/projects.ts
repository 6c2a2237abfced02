import { create } from "@bufbuild/protobuf";
import type { ServiceImpl } from "@connectrpc/connect";
import { invalid } from "../core/errors.js";
import { displayName } from "../core/states.js";
import type { Egress } from "../egress/egress.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { KeySchema } from "../gen/barista/node/v1alpha1/projects_pb.js";
import type { Addresses } from "../instances/addresses.js";
import { idOf } from "../journal/records.js";
import { mediationOf } from "../network/policy.js";
import type { Keys } from "../projects/keys.js";
import { describeProject, updatedQuota } from "../projects/quotas.js";
import type { SecretStore } from "../projects/secret-store.js";
import type { UsageNeeds } from "./usage.js";
import { usageReport } from "./usage-report.js";

export interface ProjectNeeds extends UsageNeeds {
  keys: Keys;
  secrets: SecretStore;
  addresses: Addresses;
  /** Absent if no runtime has the `egressControl` capability. */
  egress?: Pick<Egress, "destinationsOf">;
}

/** The calls on a project's secrets, keys, quota and usage, and on what its instances have reached. */
export function projectCalls(needs: ProjectNeeds, { project }: Caller) {
  const { journal, keys, secrets, addresses, egress } = needs;
  const { read } = journal;
  return {
    async listConnections({ instanceId }) {
      const record = read.instance(instanceId);
      if (mediationOf(record.instance.spec))
        return { destinations: await egress?.destinationsOf(idOf(record)) };
      throw invalid(
        `The connections of ${displayName(record.instance)} are not recorded, because they do not pass the egress proxy. They do with a rule by name, a secret or --egress mediated.`,
      );
    },

    async setSecret(request) {
      const secret = await secrets.set(project, request);
      await addresses.updateFirewall();
      return secret;
    },
    async deleteSecret({ name }) {
      await secrets.remove(project, name);
      await addresses.updateFirewall();
      return {};
    },
    listSecrets: () => ({ secrets: read.projects.secrets().map(({ secret }) => secret) }),

    createKey: ({ key = create(KeySchema) }) =>
      keys.create({ ...key, project: key.project || project }),
    listKeys: () => ({ keys: read.projects.keys() }),
    deleteKey: ({ name }) => keys.revoke(project, name).then(() => ({})),

    getProject: () => describeProject(read),
    async setQuota(request) {
      await journal.commit((tx) =>
        tx.projects.putQuota(project, updatedQuota(tx.read.projects.quota(), request)),
      );
      return describeProject(read);
    },
    getUsage: (request) => usageReport(needs, request),
  } satisfies Partial<ServiceImpl<typeof NodeAgent>>;
}
