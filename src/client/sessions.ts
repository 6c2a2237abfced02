import type { Socket } from "node:net";
import { Http2SessionManager } from "@connectrpc/connect-node";
import { CONNECTION_WINDOW_BYTES, SESSION_MEMORY_MB, STREAM_WINDOW_BYTES } from "../core/http2.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";

const DOWNLOAD_PATH = `/${NodeAgent.typeName}/${NodeAgent.method.readFile.name}`;

/**
 * A client's HTTP/2 connections to its node, each made when it is first needed.
 *
 * Only one direction of a connection may carry much at once, as `STREAM_WINDOW_BYTES` explains. On
 * the main one that is the client's, and the node's is held to HTTP/2's default window of 64 KiB.
 * Downloads have a second one, with wide windows, on which the client sends only their requests.
 */
export class Sessions {
  readonly authority = "http://node";
  readonly #main: Http2SessionManager;
  readonly #downloads: Http2SessionManager;

  constructor(createConnection: () => Socket) {
    const options = { createConnection, maxSessionMemory: SESSION_MEMORY_MB };
    const settings = { initialWindowSize: STREAM_WINDOW_BYTES };
    this.#main = new Http2SessionManager(this.authority, undefined, options);
    this.#downloads = new Http2SessionManager(this.authority, undefined, { ...options, settings });
  }

  async request(...call: Parameters<Http2SessionManager["request"]>) {
    const [, path] = call;
    const stream = await (path === DOWNLOAD_PATH ? this.#downloads : this.#main).request(...call);
    // The node resets a stream after its status. If the request is still open then, Node.js gives
    // a reader that lags behind "Premature close" in place of that status.
    stream.once("trailers", () => stream.end());
    if (path !== DOWNLOAD_PATH) return stream;
    // Unlike a stream's window, that of the whole connection is not among the settings.
    const { session } = stream;
    if (session && !session.destroyed) session.setLocalWindowSize(CONNECTION_WINDOW_BYTES);
    return stream;
  }

  /** Connect needs this only to time its pings, and none are sent. */
  notifyResponseByteRead(): void {}

  abort(): void {
    this.#main.abort();
    this.#downloads.abort();
  }
}
