import { createHash, timingSafeEqual } from "node:crypto";
import { Code, ConnectError } from "@connectrpc/connect";

/** Who may call: anyone who can open the unix socket, the holders of a token, or anyone at all. */
export type Access = "socket" | { token: string } | "anonymous";

/** The headers that decide whether a request is let in. */
export interface Credentials {
  authorization?: string;
  origin?: string;
}

const digest = (text: string) => createHash("sha256").update(text).digest();

/** Why a request is kept out, if it is. */
export function refusalOf(access: Access, headers: Credentials): ConnectError | undefined {
  if (typeof access === "object") {
    const given = /^Bearer +(.*)$/i.exec(headers.authorization ?? "")?.[1] ?? "";
    if (!timingSafeEqual(digest(given), digest(access.token))) {
      const message = `This address needs the token that is in the file "token" of the node's data directory. Give it with --token-file or BARISTA_TOKEN.`;
      return new ConnectError(message, Code.Unauthenticated);
    }
  }
  // Without a token, any web page could otherwise drive a node on its visitor's loopback.
  if (access === "anonymous" && headers.origin !== undefined) {
    return new ConnectError("Requests from a browser need a token.", Code.PermissionDenied);
  }
  return undefined;
}
