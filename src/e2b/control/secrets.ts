// E2B's secrets are those of the node's that follow rules. This API sees no others.
import { timestampDate } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { z } from "zod";
import { invalid, notFound } from "../../core/errors.js";
import type { Secret } from "../../gen/barista/node/v1alpha1/network_pb.js";
import type { Adapter } from "../adapter.js";
import { refusal } from "../errors.js";
import type { Routes } from "./call.js";
import { Page, TextMap } from "./requests.js";

const ID_PREFIX = "sec_";
const OUR_PREFIX = "E2B_";
const METADATA_LABEL = "e2b.metadata";

const UpdateBody = z.strictObject({ value: z.string(), metadata: TextMap.optional() });
const CreateBody = UpdateBody.extend({
  name: z
    .string()
    .regex(
      /^(?!sec_)[\w-]{1,100}$/i,
      "Use up to 100 letters, digits, dashes and underscores, and not sec_ first",
    ),
});
const Query = Page.extend({ nextToken: z.string().optional() });

/** The node's names have no dash. E2B's have no capital, so one can stand for it. */
const ourName = (name: string) =>
  OUR_PREFIX + name.toLowerCase().replace(/^sec_/, "").replaceAll("-", "D");
const theirName = (name: string) => name.slice(OUR_PREFIX.length).replaceAll("D", "-");

export const SECRET_ROUTES: Routes = {
  async "POST /secrets"({ adapter, body }) {
    const { name, ...content } = await body(CreateBody);
    const create = async () => {
      const { secrets } = await adapter.node.listSecrets({});
      if (secrets.every((it) => it.name !== ourName(name)))
        return set(adapter, ourName(name), content);
      throw refusal(
        Code.AlreadyExists,
        `There is a secret "${name}" already. Update it, or choose another name.`,
      );
    };
    return { status: 201, body: await adapter.turns.take("secrets", create) };
  },

  async "GET /secrets"({ adapter, query }) {
    const { limit, nextToken = "" } = query(Query);
    const rest = (await allSecrets(adapter)).filter(({ name }) => name > nextToken);
    return {
      body: rest.slice(0, limit).map(infoOf),
      nextToken: rest[limit] && rest[limit - 1]?.name,
    };
  },

  "GET /secrets/ID": async ({ adapter, id }) => ({ body: infoOf(await getSecret(adapter, id)) }),

  async "POST /secrets/ID"({ adapter, id, body }) {
    const content = await body(UpdateBody);
    return { body: await set(adapter, (await getSecret(adapter, id)).name, content) };
  },

  async "DELETE /secrets/ID"({ adapter, id }) {
    await adapter.node.deleteSecret({ name: (await getSecret(adapter, id)).name });
    return {};
  },
};

/** Turns the references in a header's value into the node's. */
export async function secretsAsOurs(adapter: Adapter, value: string): Promise<string> {
  for (const [, reference = ""] of value.matchAll(/\$\{([^}]*)\}/g)) {
    const [, name] = /^e2b\.secrets\.(.+)$/.exec(reference) ?? [];
    if (!name)
      throw invalid(`A header's value has \${${reference}}. Only Secret.fill() can be filled in.`);
    await getSecret(adapter, name).catch((error) => Promise.reject(invalid(error.message)));
  }
  return value.replace(/\$\{e2b\.secrets\.([^}]+)\}/g, (_, name) => `\${${ourName(name)}}`);
}

export function secretsAsE2bs(value: string): string {
  return value.replace(/\$\{(E2B_\w+)\}/g, (_, name) => `\${e2b.secrets.${theirName(name)}}`);
}

async function set(
  { node }: Adapter,
  name: string,
  { value, metadata }: z.infer<typeof UpdateBody>,
) {
  const labels = metadata && { [METADATA_LABEL]: JSON.stringify(metadata) };
  return infoOf(await node.setSecret({ name, value, labels, followsRules: true }));
}

async function allSecrets({ node }: Adapter): Promise<Secret[]> {
  const { secrets } = await node.listSecrets({});
  return secrets.filter(({ name, followsRules }) => followsRules && name.startsWith(OUR_PREFIX));
}

async function getSecret(adapter: Adapter, nameOrId: string): Promise<Secret> {
  const found = (await allSecrets(adapter)).find(({ name }) => name === ourName(nameOrId));
  if (found) return found;
  throw notFound(`There is no secret "${nameOrId}".`);
}

function infoOf({ name, version, labels, createdAt, updatedAt }: Secret) {
  return {
    secretID: ID_PREFIX + theirName(name),
    name: theirName(name),
    currentVersion: version,
    metadata: JSON.parse(labels[METADATA_LABEL] ?? "{}"),
    createdAt: createdAt && timestampDate(createdAt),
    updatedAt: updatedAt && timestampDate(updatedAt),
  };
}
