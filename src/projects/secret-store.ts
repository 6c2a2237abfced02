import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import pLimit from "p-limit";
import { invalid, notFound } from "../core/errors.js";
import { SecretRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import {
  type Secret,
  SecretSchema,
  type SetSecretRequest,
} from "../gen/barista/node/v1alpha1/network_pb.js";
import type { Journal } from "../journal/journal.js";
import type { Queries } from "../journal/queries.js";
import { checkedDomains } from "../network/domains.js";
import { checkVariable } from "../network/secret-rules.js";
import { seal, unseal } from "./sealing.js";

const MAX_VALUE_BYTES = 8192;
const MAX_SECRETS = 1000;

/** The file that holds the key under which values are stored. */
export interface KeyFile {
  path: string;
  /** It gives nothing if the file is missing. */
  read(): Promise<string | undefined>;
  make(): Promise<string>;
}

/** Stores the projects' secrets, encrypted. Only the egress proxy is ever given a value. */
export class SecretStore {
  readonly #inTurn = pLimit(1);
  #key: string | undefined;

  constructor(
    private readonly journal: Journal,
    private readonly keyFile: KeyFile,
  ) {}

  async set(project: string, request: SetSecretRequest): Promise<Secret> {
    const name = request.name.trim();
    checkVariable(name);
    const value = checkedValue(request.value);
    const asked = checkedDomains(request.domains);
    if (JSON.stringify(request.labels).length > MAX_VALUE_BYTES)
      throw invalid(`A secret's labels have at most ${MAX_VALUE_BYTES} characters.`);
    const key = await this.#inTurn(() => this.#keyToSeal());
    const stored = await this.journal.commit((tx) => {
      const { projects } = tx.read.of(project);
      const earlier = projects.findSecret(name)?.secret;
      const followsRules = asked.length === 0 && (request.followsRules || !!earlier?.followsRules);
      const domains = followsRules || asked.length > 0 ? asked : earlier?.domains;
      if (!domains) throw invalid(`Name the hosts that may be sent ${name}, with --domain.`);
      if (!earlier && projects.secrets().length >= MAX_SECRETS)
        throw invalid(`A project has at most ${MAX_SECRETS} secrets. Remove one.`);
      const updatedAt = timestampFromMs(tx.nowMs);
      const secret = create(SecretSchema, {
        ...{ name, project, domains, followsRules, updatedAt },
        labels: { ...earlier?.labels, ...request.labels },
        version: (earlier?.version ?? 0) + 1,
        createdAt: earlier?.createdAt ?? updatedAt,
      });
      const record = create(SecretRecordSchema, { sealedValue: seal(key, secret, value) });
      tx.projects.putSecret({ ...record, secret });
      return secret;
    });
    await this.journal.eraseDeleted();
    return stored;
  }

  async remove(project: string, name: string): Promise<void> {
    await this.journal.commit((tx) =>
      tx.projects.deleteSecret(requireSecret(tx.read, project, name.trim())),
    );
    await this.journal.eraseDeleted();
  }

  /** It gives nothing if there is no such secret, and throws if it cannot be decrypted. */
  async open(project: string, name: string) {
    const record = this.journal.read.of(project).projects.findSecret(name);
    if (!record) return undefined;
    const key = this.#key ?? (await this.keyFile.read());
    const value = key && unseal(key, record.secret, record.sealedValue);
    if (!value) throw this.#wrongKey();
    this.#key = key;
    return { value, domains: record.secret.domains, followsRules: record.secret.followsRules };
  }

  /** A key that is missing, as on a volume that is not mounted, must not be replaced by a second one. */
  async #keyToSeal(): Promise<string> {
    const key = await this.keyFile.read();
    const stored = this.journal.read.projects.secrets();
    const fits = key && stored.some(({ secret, sealedValue }) => unseal(key, secret, sealedValue));
    if (!fits && stored.length > 0) throw this.#wrongKey();
    this.#key = key ?? (await this.keyFile.make());
    return this.#key;
  }

  #wrongKey(): Error {
    return invalid(
      `${this.keyFile.path} is missing, or is not the key that the secrets were stored under. Put it back, or remove every secret and set them again.`,
    );
  }
}

export function requireSecret(read: Queries, project: string, name: string): Secret {
  const found = read.of(project).projects.findSecret(name)?.secret;
  if (found) return found;
  throw notFound(`There is no secret "${name.slice(0, 100)}". "barista secret ls" lists them.`);
}

/** No message quotes the value. */
function checkedValue(typed: string): string {
  const value = typed.trim();
  if (!value) throw invalid("The secret's value is empty. Give it on stdin.");
  if (value.length > MAX_VALUE_BYTES || !/^[ -~]+$/.test(value)) {
    throw invalid(
      `A secret goes into a header, so it must be one line of up to ${MAX_VALUE_BYTES} printable ASCII characters.`,
    );
  }
  if (/^(["']).*\1$/.test(value)) throw invalid("The secret's value is in quotes. Leave them out.");
  return value;
}
