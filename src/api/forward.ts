import { once } from "node:events";
import { Code } from "@connectrpc/connect";
import { noteChunk } from "../core/bulk-heap.js";
import { BaristaError, invalid, messageOf } from "../core/errors.js";
import { GUEST_PORT } from "../core/guest-layout.js";
import { displayName } from "../core/states.js";
import { canBePublished } from "../gateway/endpoints.js";
import type { Ports } from "../gateway/ports.js";
import { ErrorReason, type ForwardFrame } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { OpenRequests } from "../instances/open-requests.js";
import type { Journal } from "../journal/journal.js";
import { idOf } from "../journal/records.js";
import type { Uses } from "../sleep/uses.js";
import type { Waker } from "../sleep/waker.js";

export interface ForwardNeeds {
  journal: Journal;
  waker: Waker;
  uses: Uses;
  requests: OpenRequests;
  ports: Ports;
}

/** Joins a call to a TCP port of an instance. Each direction can end without the other. */
export async function* forward(
  { journal, waker, uses, requests, ports }: ForwardNeeds,
  frames: AsyncIterable<ForwardFrame>,
  clientGone: AbortSignal,
) {
  const input = frames[Symbol.asyncIterator]();
  const { instanceId = "", port = 0 }: Partial<ForwardFrame> = (await input.next()).value ?? {};
  const record = journal.read.instance(instanceId);
  if (!canBePublished(port))
    throw invalid(`Port ${port} cannot be forwarded. Use 1 to 65535, apart from ${GUEST_PORT}.`);
  const [id, name] = [idOf(record), displayName(record.instance)];
  const over = new AbortController();
  const signal = AbortSignal.any([clientGone, over.signal]);
  const cut = () => over.abort(new Error("the instance was paused or stopped"));
  const failure = (error: unknown) =>
    new BaristaError(
      ErrorReason.UNSPECIFIED,
      `The connection to port ${port} of ${name} failed: ${messageOf(signal.aborted ? signal.reason : error)}.`,
      { code: Code.Aborted },
    );

  try {
    const wakeReason = `a connection to port ${port}`;
    const use = { action: "connect to", wakeReason, needsReady: true, signal };
    const connections = await waker.whenRunning(id, use, (running) => {
      requests.add(id, { isEndless: true, cut }, signal);
      return ports.of(running);
    });
    const socket = await connections
      .open(port, signal)
      .catch((error) => Promise.reject(failure(error)));
    socket.allowHalfOpen = true;
    socket.on("error", () => {});
    signal.addEventListener("abort", () => socket.destroy());
    if (signal.aborted) socket.destroy();

    async function sendInput(): Promise<void> {
      for await (const { data, end } of { [Symbol.asyncIterator]: () => input }) {
        uses.noteWork(id);
        noteChunk(data);
        if (data.length > 0 && !socket.write(data)) await once(socket, "drain", { signal });
        if (end) return new Promise((resolve) => socket.end(resolve));
      }
      // Some HTTP/2 clients end their stream when they cancel, which must not pass for the end of the data.
      throw new Error("the client has left");
    }
    const sent = sendInput().catch((error) => socket.destroyed || over.abort(error));
    try {
      yield {};
      for await (const data of socket.iterator({ destroyOnReturn: false })) {
        noteChunk(data);
        yield { data };
      }
      yield { end: true };
      await sent;
    } catch (error) {
      throw failure(error);
    }
  } finally {
    over.abort();
  }
}
