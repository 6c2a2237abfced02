import type { Driver } from "./driver.js";

export const openFrame = (instanceId: string, path: string, mode = 0) =>
  ({ frame: { case: "open", value: { instanceId, path, mode } } }) as const;

export const chunkFrame = (data: string | Uint8Array) =>
  ({ frame: { case: "chunk", value: Buffer.from(data) } }) as const;

/** Uploads in chunks of 3 MiB, and returns how many bytes the node says that it wrote. */
export async function writeFile(
  { api }: Driver,
  instanceId: string,
  path: string,
  content: string | Uint8Array,
  mode = 0,
) {
  const data = Buffer.from(content);
  async function* frames() {
    yield openFrame(instanceId, path, mode);
    for (let at = 0; at < data.length; at += 3 << 20) {
      yield chunkFrame(data.subarray(at, at + (3 << 20)));
    }
  }
  return Number((await api.writeFile(frames())).bytesWritten);
}

/** Downloads a file, and throws unless its stream ends with `eof`. */
export async function readFile({ api }: Driver, instanceId: string, path: string, range = {}) {
  const chunks = [];
  for await (const chunk of api.readFile({ instanceId, path, ...range })) chunks.push(chunk);
  if (!chunks.at(-1)?.eof) throw new Error(`The stream of ${path} ended without eof.`);
  return Buffer.concat(chunks.map(({ data }) => data));
}
