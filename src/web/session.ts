// Who is signed in, and the clients that act for them.
import { fromJsonString, toJsonString } from "@bufbuild/protobuf";
import { Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";
import { Connection } from "../client/connection.js";
import { Console, type Session, SessionSchema } from "../gen/barista/console/v1/console_pb.js";
import { Store, useStore } from "./store.js";

const STORED = "session";

function storedSession() {
  const text = localStorage.getItem(STORED);
  return text ? fromJsonString(SessionSchema, text, { ignoreUnknownFields: true }) : undefined;
}

export const session = new Store(storedSession());
addEventListener("storage", ({ key }) => key === STORED && location.reload());

const authorization = () => `Bearer ${session.value?.token}`;

const authorize: Interceptor = (next) => (request) => {
  request.header.set("authorization", authorization());
  return next(request).catch((error) => {
    if (session.value && ConnectError.from(error).code === Code.Unauthenticated) forget();
    throw error;
  });
};

const transport = createConnectTransport({
  baseUrl: location.origin,
  useBinaryFormat: true,
  interceptors: [authorize],
});
export const connection = new Connection(transport);
export const { rpc } = connection;
export const consoleRpc = createClient(Console, transport);

export function sessionFor(secret: string): Promise<Session> {
  return createClient(Console, createConnectTransport({ baseUrl: location.origin })).signIn({
    secret,
  });
}

/** Loading the page again leaves nothing of an earlier session's project in memory. */
export function adopt(given: Session): void {
  localStorage.setItem(STORED, toJsonString(SessionSchema, given));
  if (session.value) location.reload();
  else session.set(given);
}

export function signOut(): Promise<void> {
  return consoleRpc.signOut({}).then(forget, forget);
}

function forget(): void {
  // Another tab may have signed in again.
  if (storedSession()?.token === session.value?.token) localStorage.removeItem(STORED);
  location.reload();
}

/** The node enforces these. The page only leaves out what would be refused. */
export function useRights() {
  const { isAdmin = false, readOnly = true } = useStore(session) ?? {};
  return { isAdmin, mayWrite: !readOnly };
}

export async function upload(instance: string, path: string, body: Blob | string): Promise<void> {
  const request = { method: "POST", headers: { authorization: authorization() }, body };
  const response = await fetch(`/upload?${new URLSearchParams({ instance, path })}`, request);
  if (!response.ok) throw new Error((await response.json()).message);
}

/** An administrator sees every project, but a name is looked up only in the session's own. */
export const isOwn = (project: string) => project === session.value?.project;
