// Has the guest's programs trust the node's authority, beside those that the image trusts.
import {
  appendFileSync,
  existsSync,
  mkdirSync,
  readFileSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { dirname } from "node:path";
import { SYSTEM_BUNDLES } from "../../core/certificate-files.js";
import { AUTHORITY_FILE, RED_HAT_AUTHORITY_FILE } from "../../core/guest-layout.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { attempt, orNothing } from "../errors.js";

/** Many clients bring a list of their own, unless one of these names another. */
const BUNDLE_VARIABLES = [
  "SSL_CERT_FILE",
  "REQUESTS_CA_BUNDLE",
  "GIT_SSL_CAINFO",
  "CURL_CA_BUNDLE",
];
const MAX_BUNDLE_BYTES = 16 << 20;

let trusted = { authority: "", variables: {} as Record<string, string> };

/** What the instance's own variables are laid over. */
export const trustVariables = () => trusted.variables;

export function trustAuthority({ env }: Bootstrap, authority: string): void {
  if (!authority || authority === trusted.authority) return;
  attempt("trust the node's authority", () => {
    writeWithFolder(AUTHORITY_FILE, authority);
    if (existsSync(dirname(RED_HAT_AUTHORITY_FILE)))
      writeWithFolder(RED_HAT_AUTHORITY_FILE, authority);
    const bundle = SYSTEM_BUNDLES.find(isBundle) ?? makeBundle();
    const variables = {
      ...Object.fromEntries(BUNDLE_VARIABLES.map((name) => [name, bundle])),
      NODE_EXTRA_CA_CERTS: AUTHORITY_FILE,
    };
    // The image may have set one of the variables itself, and that file must then have it too.
    const ownFiles = Object.keys(variables).flatMap((name) => env[name] ?? []);
    for (const path of [bundle, ...ownFiles].filter(isBundle)) {
      if (!readFileSync(path, "utf8").includes(authority)) appendFileSync(path, `\n${authority}`);
    }
    trusted = { authority, variables };
  });
}

/** A pipe in a file's place would hang the agent. */
function isBundle(path: string): boolean {
  const found = orNothing(() => statSync(path));
  return !!found?.isFile() && found.size <= MAX_BUNDLE_BYTES;
}

/** With the node's authority alone in it, clients that have a list of their own would lose all other hosts. */
function makeBundle(): string {
  const [path] = SYSTEM_BUNDLES;
  writeWithFolder(path, `${process.getBuiltinModule("node:tls").rootCertificates.join("\n")}\n`);
  return path;
}

function writeWithFolder(path: string, text: string): void {
  mkdirSync(dirname(path), { recursive: true });
  if (existsSync(path) && !isBundle(path)) throw new Error(`${path} is not a file`);
  writeFileSync(path, text);
}
