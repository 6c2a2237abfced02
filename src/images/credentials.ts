// skopeo reads the passwords in Docker's config.json. It ignores `credsStore`, and does not know the
// name under which helpers keep Docker Hub, so the helpers are asked here.
import { writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";
import { z } from "zod";
import { BaristaError, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { readIfPresent } from "../host/files.js";
import { findProgram } from "../host/programs.js";
import { parseJson } from "./parse-json.js";
import { TransferFailure, type TransferOptions, transfer } from "./transfer.js";

const DOCKER_HUB = "https://index.docker.io/v1/";
const NO_LOGIN = "credentials not found";

const configSchema = z.object({
  credsStore: z.string().optional(),
  credHelpers: z.record(z.string(), z.string()).optional(),
});
const loginSchema = z.object({ Username: z.string(), Secret: z.string() });

export function dockerConfigPath(): string {
  return join(process.env.DOCKER_CONFIG || join(homedir(), ".docker"), "config.json");
}

/** If a credential helper has a login for the registry, puts it in `cwd` and gives skopeo's flag. */
export async function loginFlags(registry: string, options: TransferOptions): Promise<string[]> {
  const server = registry === "docker.io" ? DOCKER_HUB : registry;
  const config = parseJson(configSchema, (await readIfPresent(dockerConfigPath())) ?? "");
  const helper = config?.credHelpers?.[server] ?? config?.credsStore;
  const login = helper && (await ask(`docker-credential-${helper}`, server, options));
  if (!login) return [];

  const { Username, Secret } = login;
  const isToken = Username === "<token>";
  const auth = Buffer.from(`${Username}:${isToken ? "" : Secret}`).toString("base64");
  const auths = { [registry]: { auth, ...(isToken && { identitytoken: Secret }) } };
  // An argument would show in the host's list of processes.
  await writeFile(join(options.cwd, "auth.json"), JSON.stringify({ auths }), { mode: 0o600 });
  return ["--authfile=auth.json"];
}

async function ask(program: string, server: string, options: TransferOptions) {
  const unusable = (why: string) =>
    new BaristaError(
      ErrorReason.SUBSTRATE_UNAVAILABLE,
      `${dockerConfigPath()} names the credential helper ${program}, which ${why}. ` +
        "Make it work for the node's user, or take it out of that file.",
    );
  if (!findProgram(program)) throw unusable("is not on the node's PATH");
  const answer = await transfer(program, ["get"], { ...options, input: server }).catch((error) => {
    if (!(error instanceof TransferFailure)) throw error;
    if (!error.message.includes(NO_LOGIN)) throw unusable(`failed (${messageOf(error)})`);
  });
  if (!answer) return undefined;
  const login = parseJson(loginSchema, answer);
  if (!login) throw unusable("gave no Username and Secret");
  return login.Secret ? login : undefined;
}
