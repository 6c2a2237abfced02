// Which sandbox a request is for, and whether it may reach it.

import { Code } from "@connectrpc/connect";
import { isSameSecret } from "../../core/same-secret.js";
import type { Instance } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "../adapter.js";
import { refusal } from "../errors.js";
import { type Exchange, header } from "../http.js";
import { findSandbox, stateOf } from "../sandbox.js";

/** A SHA-256 in base64, without its padding. */
const SIGNATURE = /^v1_([A-Za-z\d+/]{43})$/;
const EXPIRY = /^-?[\d.]{1,32}$/;

/** The id of the sandbox whose access token the request has. */
export function idByToken(adapter: Adapter, { request }: Exchange): string {
  const id =
    header(request, "e2b-sandbox-id") ||
    (adapter.endpoints.targetOf(request.headers.host)?.instance ?? "");
  if (isSameSecret(header(request, "x-access-token"), adapter.tokens.of(id))) return id;
  const message = "The sandbox's access token is missing or wrong. Sandbox.connect() fetches it.";
  throw refusal(Code.Unauthenticated, message);
}

/** The id of the sandbox whose token signed the URL, which need not name it. The refusals are in envd's words. */
export async function idBySignature(adapter: Adapter, { request, url }: Exchange): Promise<string> {
  const given = (name: string) => url.searchParams.get(name) ?? "";
  const expiry = url.searchParams.get("signature_expiration");
  const [, hash] = SIGNATURE.exec(given("signature")) ?? [];
  // Colons separate the signed fields, so one in the user name could move the end of the path.
  if (hash && !given("username").includes(":") && (expiry === null || EXPIRY.test(expiry))) {
    const operation = request.method === "GET" ? "read" : "write";
    const before = `${given("path")}:${operation}:${given("username")}:`;
    const after = expiry === null ? "" : `:${expiry}`;
    const id = await adapter.tokens.findSigner(Buffer.from(hash, "base64"), before, after);
    if (id && (await findSandbox(adapter, id))) {
      if (expiry === null || Number(expiry) * 1000 > Date.now()) return id;
      throw refusal(Code.Unauthenticated, "signature is already expired");
    }
  }
  throw refusal(Code.Unauthenticated, "invalid signature");
}

/** Throws unless the sandbox runs or, where `mayWake` allows it, will be resumed by its use. */
export async function requireRunning(
  adapter: Adapter,
  id: string,
  { mayWake }: { mayWake: boolean },
): Promise<Instance> {
  const sandbox = await findSandbox(adapter, id);
  if (sandbox && (stateOf(sandbox) === "running" || (mayWake && sandbox.policy?.wakeOnUse)))
    return sandbox;
  const why = sandbox
    ? "it is paused, and Sandbox.connect() resumes it"
    : "it was killed, or it timed out";
  // The SDKs look for the words "was not found" to tell this from a fault of the network.
  throw refusal(Code.Unavailable, `A running sandbox ${id} was not found: ${why}`);
}
