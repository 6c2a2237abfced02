// Where a request may carry a token. None of them is passed on to the workload.

import type { IncomingMessage } from "node:http";
import { isLoopback } from "../core/address.js";
import { LOOPBACK_HEADER } from "../core/peer-headers.js";
import { isSameSecret } from "../core/same-secret.js";

const TOKEN_HEADERS = ["barista-token", "e2b-traffic-access-token"];
/** Browsers can set no header on a link or a WebSocket. They get a cookie for what follows. */
const PARAMETER = "barista_token";
const SET_BY_PROXIES = ["forwarded", "x-forwarded-for", "x-real-ip"];

/** A token that opens more than one instance. It is undefined for one that the node does not know. */
export type Judge = (token: string) => "opens" | "does not open" | undefined;

/**
 * Takes the tokens out of a request, and says whether one is the instance's own or otherwise opens it. A
 * token in a link also gives the value of a Set-Cookie header for the answer.
 */
export function takeTokens(request: IncomingMessage, own: string, judge: Judge) {
  const { headers, url = "" } = request;
  const isAccepted = (given: string) => isSameSecret(given, own) || judge(given) === "opens";
  const given = TOKEN_HEADERS.flatMap((name) => headers[name] ?? []);
  for (const name of TOKEN_HEADERS) delete headers[name];

  // The workload may have bearer tokens of its own.
  const bearer = /^Bearer +(.*)$/i.exec(headers.authorization ?? "")?.[1];
  if (bearer && (isSameSecret(bearer, own) || judge(bearer))) {
    given.push(bearer);
    delete headers.authorization;
  }

  const cookies = takePairs(headers.cookie ?? "", /; */);
  if (cookies.values.length > 0) headers.cookie = cookies.rest.join("; ") || undefined;

  const [, path, query = ""] = /^([^?]*)(?:\?(.*))?$/s.exec(url) ?? [];
  const parameters = takePairs(query, /&/);
  if (parameters.values.length > 0) {
    request.url = parameters.rest.length > 0 ? `${path}?${parameters.rest.join("&")}` : path;
  }

  // A page can read its own address, so neither the node's token nor a key is valid in a link.
  const isOwn = (it: string) => isSameSecret(it, own);
  const isLink = parameters.values.some(isOwn);
  const secure = isEncrypted(request) ? "; Secure" : "";
  return {
    isValid: isLink || given.some(isAccepted) || cookies.values.some(isOwn),
    cookie: isLink ? `${PARAMETER}=${own}; Path=/; HttpOnly; SameSite=Lax${secure}` : undefined,
  };
}

/** Only the listener for peers offers these protocols. */
export function comesFromPeer({ socket }: IncomingMessage): boolean {
  return "alpnProtocol" in socket && String(socket.alpnProtocol).startsWith("gateway-");
}

/** Whether the client itself uses TLS. */
export function isEncrypted(request: IncomingMessage): boolean {
  return comesFromPeer(request)
    ? request.headers["x-forwarded-proto"] === "https"
    : "encrypted" in request.socket;
}

/** A request that a proxy on this host has passed on may come from anywhere, and does not count. */
export function comesFromLoopback(request: IncomingMessage, listensOnLoopback: boolean): boolean {
  const { socket, headers } = request;
  if (comesFromPeer(request)) return headers[LOOPBACK_HEADER] === "yes";
  return (
    listensOnLoopback &&
    isLoopback(socket.remoteAddress ?? "") &&
    SET_BY_PROXIES.every((it) => !(it in headers))
  );
}

/** Splits our pairs off a query or a cookie. The rest is not parsed, so it stays byte for byte. */
function takePairs(text: string, separator: RegExp) {
  const prefix = `${PARAMETER}=`;
  const pairs = text.split(separator);
  return {
    values: pairs.filter((it) => it.startsWith(prefix)).map((it) => it.slice(prefix.length)),
    rest: pairs.filter((it) => !it.startsWith(prefix)),
  };
}
