// GET and POST /files. Both stream, so a file may have any size that the sandbox has room for.
import { on, once } from "node:events";
import type { IncomingMessage } from "node:http";
import { posix } from "node:path";
import { PassThrough, pipeline, type Readable } from "node:stream";
import { createGunzip } from "node:zlib";
import { Busboy } from "@fastify/busboy";
import { invalid, messageOf } from "../../core/errors.js";
import type { User } from "../../gen/barista/types/v1alpha1/types_pb.js";
import { type Exchange, header, sendJson } from "../http.js";
import { type Caller, pathFor } from "./caller.js";
import { attributesFor } from "./metadata.js";

const METADATA_HEADER = "x-metadata-";
const MAX_METADATA_BYTES = 4096;
const MAX_FILES = 10_000;

interface Upload {
  path: string;
  content: Readable;
}

export async function download(caller: Caller, { url, response, signal }: Exchange) {
  const { node, instanceId, options } = caller;
  const path = pathFor(await caller.user(), url.searchParams.get("path") ?? "");
  const name = Buffer.from(posix.basename(path)).toString("hex").replace(/../g, "%$&");
  // A browser must not run a sandbox's file as a page of the gateway's.
  const headers = {
    "content-type": "application/octet-stream",
    "content-disposition": `attachment; filename*=UTF-8''${name}`,
    "x-content-type-options": "nosniff",
  };
  for await (const { data } of node.readFile({ instanceId, path }, options)) {
    if (!response.headersSent) response.writeHead(200, headers);
    if (!response.write(data)) await once(response, "drain", { signal });
  }
  response.end();
}

/** Each file appears whole or not at all. Those before one that fails stay. */
export async function upload(caller: Caller, exchange: Exchange): Promise<void> {
  const metadata = metadataOf(exchange.request);
  const user = await caller.user();
  const written = [];
  for await (const { path: given, content } of uploadsIn(exchange)) {
    if (!given) throw invalid("Name the file, in the URL's path parameter or as its filename.");
    const path = pathFor(user, given);
    await write(caller, user, { path, content }, attributesFor(metadata));
    written.push({
      name: posix.basename(path),
      type: "file",
      path,
      ...(Object.keys(metadata).length > 0 && { metadata }),
    });
  }
  if (written.length === 0) throw invalid('The form has no file. Send one in the field "file".');
  sendJson(exchange, 200, written);
}

async function write(
  caller: Caller,
  owner: User,
  { path, content }: Upload,
  attributes: Record<string, string>,
): Promise<void> {
  const { node, instanceId, options } = caller;
  async function* frames() {
    const value = { instanceId, path, user: owner.user, attributes };
    yield { frame: { case: "open", value } as const };
    for await (const chunk of content.iterator({ destroyOnReturn: false })) {
      yield { frame: { case: "chunk", value: chunk } as const };
    }
  }
  await caller.makeFolders(owner, posix.dirname(path));
  await node.writeFile(frames(), options).catch((caught) => {
    throw content.errored ? malformed(content.errored) : caught;
  });
}

async function* uploadsIn({ request, url, signal }: Exchange): AsyncGenerator<Upload> {
  const path = url.searchParams.get("path") ?? "";
  const type = header(request, "content-type");
  // Destroying the request itself would close the connection before the answer. An abort's error
  // reaches the reader even if that comes later.
  const raw = request.pipe(new PassThrough({ signal }).on("error", () => {}));
  const body = decoded(raw, header(request, "content-encoding"));
  if (!/^multipart\/form-data/i.test(type)) return yield { path, content: body };

  let count = 0;
  for await (const { path: filename, content } of filesInForm(body, type)) {
    if (++count > (path ? 1 : MAX_FILES)) {
      throw invalid(`Send one file to a URL with a path, and at most ${MAX_FILES} to one without.`);
    }
    yield { path: path || filename, content };
  }
}

async function* filesInForm(body: Readable, type: string): AsyncGenerator<Upload> {
  try {
    const form = new Busboy({
      headers: { "content-type": type },
      preservePath: true,
      isPartAFile: (field) => field === "file",
      limits: { fields: 0 },
    });
    // Busboy ends a part that is cut short as if it were whole, and only emits an error before that.
    let latest: Readable | undefined;
    form.on("file", (_, content) => {
      latest = content.on("error", (error) => content.destroy(error));
      // Busboy waits only for a large file. It would read on past any number of small ones.
      form.cork();
    });
    const parts = on(form, "file", { close: ["finish"] });
    pipeline(body, form, (error) => error && latest?.destroy(error));
    for await (const [, content, filename = ""] of parts) {
      form.uncork();
      // Forms escape these three characters of a name, and no others.
      yield { path: filename.replace(/%(22|0A|0D)/g, decodeURIComponent), content };
    }
  } catch (caught) {
    throw malformed(caught);
  }
}

function decoded(body: Readable, encoding: string): Readable {
  if (encoding === "gzip") return pipeline(body, createGunzip(), () => {});
  if (encoding === "" || encoding === "identity") return body;
  throw invalid(`The encoding "${encoding}" is not known. Use gzip, or none.`);
}

function metadataOf(request: IncomingMessage): Record<string, string> {
  const pairs = Object.keys(request.headers)
    .filter((name) => name.startsWith(METADATA_HEADER))
    .map((name) => [name.slice(METADATA_HEADER.length), header(request, name)]);
  if (Buffer.byteLength(pairs.flat().join("")) <= MAX_METADATA_BYTES)
    return Object.fromEntries(pairs);
  throw invalid(`A file's metadata may have at most ${MAX_METADATA_BYTES} bytes. Give less.`);
}

function malformed(caught: unknown): Error {
  return invalid(`The upload cannot be read: ${messageOf(caught)}. Send it again.`);
}
