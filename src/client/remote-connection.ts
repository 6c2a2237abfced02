import { readFileSync } from "node:fs";
import { connect, isIP, type Socket } from "node:net";
import { connect as connectTls } from "node:tls";
import { Code, type Interceptor } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import {
  type Address,
  DEFAULT_SOCKET,
  formatAddress,
  parseAddress,
  usesTls,
} from "../core/address.js";
import { BaristaError, hasErrno, invalid, messageOf } from "../core/errors.js";
import { KEEP_ALIVE_MS } from "../core/http2.js";
import { storedName } from "../core/names.js";
import { CONFINED_HEADER, DEFAULT_PROJECT, KEY_PREFIX, PROJECT_HEADER } from "../core/projects.js";
import { isFromNode } from "../core/wire-errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Connection, type QueueOptions } from "./connection.js";
import { isNodeAway, rootCause } from "./outage.js";
import { retries } from "./retries.js";
import { Sessions } from "./sessions.js";

const MAX_REPLY_BYTES = 64 << 20;
const DEFAULT_RETRY_TIMEOUT_MS = 30_000;

export interface RemoteOptions extends QueueOptions {
  /** A socket path or HOST:PORT. The default is `BARISTA_NODE`, or else /run/barista/node.sock. */
  node?: string;
  /** A project's key or the node's token, which TCP needs. The default is `BARISTA_TOKEN`. */
  token?: string;
  /** The one project that an administrator acts in. The default is `BARISTA_PROJECT`. */
  project?: string;
  /** Gives up all that a key without grants could not do, such as to reach the host. The default is false. */
  confined?: boolean;
  /** The CA certificate of a node on TLS, as a PEM file. The default is `BARISTA_CA_FILE`, or else Node's own CAs. */
  caFile?: string;
  /**
   * How long a call waits for a node that has answered before and is now unreachable, as in a
   * restart. No call has its effect twice. The default is 30 s, and 0 fails at once.
   */
  retryTimeoutMs?: number;
}

/** A connection over a socket. It dials when needed, and keeps the process alive only during a call. */
export class RemoteConnection extends Connection {
  override readonly retryTimeoutMs: number;
  override readonly isOverTcp: boolean;
  override readonly idSalt: string;
  readonly #address: Address;
  readonly #sessions: Sessions;

  constructor(options: RemoteOptions, interceptors: Interceptor[] = []) {
    const { BARISTA_NODE, BARISTA_TOKEN, BARISTA_CA_FILE, BARISTA_PROJECT } = process.env;
    const { caFile = BARISTA_CA_FILE, busyTimeoutMs, strictStates } = options;
    const address = parseAddress(options.node ?? (BARISTA_NODE || DEFAULT_SOCKET));
    const token = (options.token ?? BARISTA_TOKEN)?.trim();
    const named = options.project ?? (BARISTA_PROJECT || undefined);
    const project = named === undefined ? "" : storedName(named, "a project");
    const ca = caFile && usesTls(address) ? readCa(caFile) : undefined;
    const sessionManager = new Sessions(() => dial(address, ca).setKeepAlive(true, KEEP_ALIVE_MS));
    const transport = createGrpcTransport({
      baseUrl: sessionManager.authority,
      sessionManager,
      readMaxBytes: MAX_REPLY_BYTES,
      // Compressing a command's streams costs more than sending them.
      acceptCompression: [],
      interceptors: [
        ...interceptors,
        retries(() => this),
        identify(token, project, options.confined),
      ],
    });
    super(transport, { busyTimeoutMs, strictStates });
    this.retryTimeoutMs = options.retryTimeoutMs ?? DEFAULT_RETRY_TIMEOUT_MS;
    this.isOverTcp = !("path" in address);
    this.idSalt = token?.startsWith(KEY_PREFIX)
      ? token
      : project === DEFAULT_PROJECT
        ? ""
        : project;
    this.#address = address;
    this.#sessions = sessionManager;
  }

  /** Drops the sockets, and with them every call in flight. A later call dials again. */
  override close(): void {
    super.close();
    this.#sessions.abort();
  }

  /** Passes on the node's own refusals, and says what to do about a node that is unreachable. */
  protected override explain(failure: unknown): BaristaError {
    const advice = adviceFor(failure, formatAddress(this.#address));
    if (!advice) return super.explain(failure);
    const { message, code = Code.Unavailable } = advice;
    return new BaristaError(ErrorReason.UNSPECIFIED, message, { code, cause: failure });
  }
}

function readCa(file: string): string {
  try {
    return readFileSync(file, "utf8");
  } catch (caught) {
    throw invalid(
      `The CA certificate cannot be read from ${file} (${messageOf(caught)}). Check the path.`,
    );
  }
}

function dial(address: Address, ca: string | undefined): Socket {
  if ("path" in address || !usesTls(address)) return connect({ ...address, noDelay: true });
  const { host, port } = address;
  const servername = isIP(host) ? undefined : host;
  return connectTls({ host, port, servername, ca, ALPNProtocols: ["h2"] }).setNoDelay();
}

function identify(token: string | undefined, project: string, confined = false): Interceptor {
  // The error for an invalid header would quote the token.
  if (token && !/^[!-~]+$/.test(token))
    throw invalid("The token is not one word of printable ASCII.");
  return (next) => (request) => {
    if (token) request.header.set("authorization", `Bearer ${token}`);
    if (project) request.header.set(PROJECT_HEADER, project);
    if (confined) request.header.set(CONFINED_HEADER, "yes");
    return next(request);
  };
}

function adviceFor(failure: unknown, node: string): { message: string; code?: Code } | undefined {
  if (isFromNode(failure)) return undefined;
  const cause = rootCause(failure);
  if (hasErrno(cause, "ENOENT", "ENOTDIR", "ECONNREFUSED")) {
    return {
      message: `No node is running at ${node}. Start one with "sudo barista serve", or name another with --node or BARISTA_NODE.`,
    };
  }
  if (hasErrno(cause, "EACCES", "EPERM")) {
    const message = `This user may not open ${node}. Run this with sudo, or reach the node over TCP, as with "barista login".`;
    return { message, code: Code.PermissionDenied };
  }
  if (cause instanceof Error && "code" in cause && typeof cause.code === "string") {
    if (/CERT|UNABLE_TO_VERIFY/.test(cause.code)) {
      const message = `The certificate of ${node} is not trusted (${cause.message}). Use a name that it covers, and give its CA certificate with --ca-file or BARISTA_CA_FILE.`;
      return { message, code: Code.Unauthenticated };
    }
    return {
      message: `The connection to ${node} failed (${cause.message}). Check the address, and that a node is running there.`,
    };
  }
  if (!isNodeAway(failure)) return undefined;
  return {
    message: `The connection to ${node} broke during the call. Check that the node is running, and what the call has done.`,
  };
}
