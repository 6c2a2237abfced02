// Who is signed in, and the clients that act for them.
import { fromJsonString, type MessageInitShape, toJsonString } from "@bufbuild/protobuf";
import { Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";
import { Connection } from "../client/connection.js";
import {
  Console,
  type CreateDownloadRequestSchema,
  type Session,
  SessionSchema,
} from "../gen/barista/console/v1/console_pb.js";
import { Store, useStore } from "./store.js";

const STORED = "session";

function storedSession() {
  const text = localStorage.getItem(STORED);
  return text ? fromJsonString(SessionSchema, text, { ignoreUnknownFields: true }) : undefined;
}

export const session = new Store(storedSession());
/** Whose data the page may have in its memory. */
let lastSession = session.value;
addEventListener("storage", ({ key }) => key === STORED && takeStored());

export const isAsBefore = ({ name, project }: Session) =>
  name === lastSession?.name && project === lastSession.project;

/** Loading the page again leaves nothing of another's project. Without that, an unsaved edit outlasts a sign-in. */
function takeStored(): void {
  const stored = storedSession();
  if (stored && lastSession && !isAsBefore(stored)) return void location.reload();
  lastSession = stored ?? lastSession;
  session.set(stored);
}

const authorization = () => `Bearer ${session.value?.token}`;

const authorize: Interceptor = (next) => (request) => {
  const token = session.value?.token;
  request.header.set("authorization", authorization());
  return next(request).catch((error) => {
    if (token && ConnectError.from(error).code === Code.Unauthenticated) forget(token);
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

export function adopt(given: Session): void {
  localStorage.setItem(STORED, toJsonString(SessionSchema, given));
  takeStored();
}

export async function signOut(): Promise<void> {
  await consoleRpc.signOut({}).catch(() => {});
  localStorage.removeItem(STORED);
  location.reload();
}

function forget(token: string | undefined): void {
  // The user may have signed in again since the call was made.
  if (storedSession()?.token === token) localStorage.removeItem(STORED);
  takeStored();
}

/** The node enforces these. The page only leaves out what would be refused. */
export function useRights() {
  const { isAdmin = false, readOnly = true } = useStore(session) ?? {};
  return { isAdmin, mayWrite: !readOnly };
}

export async function startDownload(
  request: MessageInitShape<typeof CreateDownloadRequestSchema>,
): Promise<void> {
  const { url } = await consoleRpc.createDownload(request);
  Object.assign(document.createElement("a"), { href: url, download: "" }).click();
}

export async function upload(instance: string, path: string, body: Blob | string): Promise<void> {
  const request = { method: "POST", headers: { authorization: authorization() }, body };
  const response = await fetch(`/upload?${new URLSearchParams({ instance, path })}`, request);
  if (!response.ok) throw new Error((await response.json()).message);
}

/** An administrator sees every project, but a name is looked up only in the session's own. */
export const isOwn = (project: string) => project === session.value?.project;
