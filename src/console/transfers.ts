// Carries a guest's files to and from a browser. A download is never something that a browser would show.
import type { IncomingMessage, ServerResponse } from "node:http";
import { posix } from "node:path";
import { pipeline } from "node:stream/promises";
import type { Connection } from "../client/connection.js";

export interface FilePlace {
  instanceId: string;
  path: string;
}

export async function sendDownload(
  connection: Connection,
  place: FilePlace,
  response: ServerResponse,
  signal: AbortSignal,
): Promise<void> {
  const chunks = connection.stream(signal, (call) =>
    connection.rpc.readFile({ ...place, allowStopped: true }, call),
  );
  // A refusal comes with the first chunk, and can then still be the answer.
  const first = await chunks.next();
  const name = [...Buffer.from(posix.basename(place.path))]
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
