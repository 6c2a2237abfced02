// Carries a guest's files to and from a browser. A download is never something that a browser would show.
import type { IncomingMessage, ServerResponse } from "node:http";
import { posix } from "node:path";
import { pipeline } from "node:stream/promises";
import type { Connection } from "../client/connection.js";
import { perform } from "../client/operations.js";

export interface FilePlace {
  instanceId: string;
  path: string;
}

export interface Download extends FilePlace {
  capsuleId: string;
}

export async function sendDownload(
  connection: Connection,
  { capsuleId, ...place }: Download,
  response: ServerResponse,
  signal: AbortSignal,
): Promise<void> {
  const { rpc } = connection;
  if (!capsuleId) {
    const chunks = connection.stream(signal, (call) =>
      rpc.readFile({ ...place, allowStopped: true }, call),
    );
    return sendAttachment(posix.basename(place.path), chunks, response);
  }
  const chunks = connection.stream(signal, (call) => rpc.downloadCapsule({ capsuleId }, call));
  await sendAttachment(`${place.instanceId}.capsule`, chunks, response).finally(() =>
    perform(connection, "deleteCapsule", { capsuleId }).catch(() => {}),
  );
}

async function sendAttachment(
  fileName: string,
  chunks: AsyncGenerator<{ data: Uint8Array }>,
  response: ServerResponse,
): Promise<void> {
  // A refusal comes with the first chunk, and can then still be the answer.
  const first = await chunks.next();
  const name = [...Buffer.from(fileName)]
    .map((byte) => `%${byte.toString(16).padStart(2, "0")}`)
    .join("");
  response.writeHead(200, {
    "content-type": "application/octet-stream",
    "content-disposition": `attachment; filename*=UTF-8''${name}`,
    "content-security-policy": "sandbox; default-src 'none'",
  });
  await pipeline(async function* () {
    if (first.value) yield first.value.data;
    for await (const { data } of chunks) yield data;
  }, response);
}

/** An upload that is cut short leaves the old file. */
export async function takeUpload(
  { rpc }: Connection,
  place: FilePlace,
  request: IncomingMessage,
  signal: AbortSignal,
): Promise<void> {
  async function* frames() {
    yield { frame: { case: "open", value: { ...place, endsWithCommit: true } } } as const;
    for await (const value of request.iterator({ destroyOnReturn: false }))
      yield { frame: { case: "chunk", value } } as const;
    yield { frame: { case: "commit", value: true } } as const;
  }
  await rpc.writeFile(frames(), { signal });
}
