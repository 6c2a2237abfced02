// The files in a volume, for the bearer of its token.
import { once } from "node:events";
import { posix } from "node:path";
import { timestampDate } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { z } from "zod";
import { withVolume } from "../../client/volume-access.js";
import { invalid, notFound } from "../../core/errors.js";
import { required } from "../../core/required.js";
import { type PathEntry, PathType } from "../../gen/barista/node/v1alpha1/folders_pb.js";
import { ignoring, refusal } from "../errors.js";
import type { Call, Reply, Routes } from "./call.js";
import { getVolume } from "./volumes.js";

const MAX_ENTRIES = 50_000;
/** The account that E2B's templates have. */
const USUAL_ID = 1000;
const TYPES: Partial<Record<PathType, string>> = {
  [PathType.FILE]: "file",
  [PathType.DIRECTORY]: "directory",
  [PathType.SYMLINK]: "symlink",
};

const id = z.coerce
  .number()
  .int()
  .min(0)
  .max(2 ** 31)
  .optional();
const Metadata = z.strictObject({
  uid: id,
  gid: id,
  mode: z.coerce.number().int().min(0).max(0o7777).optional(),
});
const Query = Metadata.extend({
  path: z.string(),
  depth: z.coerce.number().int().min(1).default(1),
  force: z.stringbool().default(false),
});

/** One request's path, in the instance that has the volume. */
interface Place extends z.infer<typeof Query> {
  call: Call;
  instanceId: string;
  top: string;
}

export const VOLUME_CONTENT_ROUTES: Routes = {
  "GET /volumecontent/ID/path": inVolume(async (place) => ({ body: await statOf(place) })),

  "GET /volumecontent/ID/dir": inVolume(async (place) => ({
    body: await list(place, { depth: place.depth }),
  })),

  "GET /volumecontent/ID/file": inVolume(async ({ call, instanceId, path }) => {
    const { adapter, response, signal } = call;
    const headers = {
      "content-type": "application/octet-stream",
      "x-content-type-options": "nosniff",
    };
    for await (const { data } of adapter.node.readFile({ instanceId, path }, { signal })) {
      if (!response.headersSent) response.writeHead(200, headers);
      if (!response.write(data)) await once(response, "drain", { signal });
    }
    response.end();
    return undefined;
  }),

  "POST /volumecontent/ID/dir": inVolume(async (place) => {
    const { call, instanceId, path, mode, force } = place;
    const request = { instanceId, path, mode, parents: force, user: ownerOf(place) };
    const { created } = await call.adapter.node.makeDirectory(request, call);
    if (!created && !force) throw refusal(Code.AlreadyExists, "The folder exists already.");
    return { status: 201, body: await statOf(place) };
  }),

  "PUT /volumecontent/ID/file": inVolume(async (place) => {
    const { call, instanceId, path, mode, force } = place;
    const { node } = call.adapter;
    const user = ownerOf(place);
    if (force)
      await node.makeDirectory(
        { instanceId, path: posix.dirname(path), parents: true, user },
        call,
      );
    else if (await statOf(place).catch(ignoring(Code.NotFound)))
      throw refusal(Code.AlreadyExists, "The file exists already. Give force to replace it.");
    async function* frames() {
      yield { frame: { case: "open", value: { instanceId, path, mode, user } } as const };
      for await (const value of call.request.iterator({ destroyOnReturn: false }))
        yield { frame: { case: "chunk", value } as const };
    }
    await node.writeFile(frames(), call);
    return { status: 201, body: await statOf(place) };
  }),

  "PATCH /volumecontent/ID/path": inVolume(async (place) => {
    const { call, instanceId, path } = place;
    await call.adapter.node.changePath({ instanceId, path, ...(await call.body(Metadata)) }, call);
    return { body: await statOf(place) };
  }),

  "DELETE /volumecontent/ID/path": inVolume(async ({ call, instanceId, path, top }) => {
    if (path === top)
      throw invalid("The volume's top folder cannot be removed. Destroy the volume.");
    const { removed } = await call.adapter.node.removePath(
      { instanceId, path, recursive: true },
      call,
    );
    if (!removed) throw notFound("There is nothing at that path.");
    return {};
  }),
};

function inVolume(work: (place: Place) => Promise<Reply>): Routes[string] {
  return async (call) => {
    const { adapter, request, signal, ticket } = call;
    const query = call.query(Query);
    const { name, stamp } = await getVolume(adapter, call.id);
    if (ticket && ticket.stamp !== stamp)
      throw notFound(`The token's volume "${name}" has been destroyed.`);
    const readOnly = request.method === "GET";
    // Each call may need the volume to itself.
    return adapter.turns.take(`volume ${name} ${stamp}`, () =>
      withVolume(
        adapter.connection,
        { name, readOnly, signal },
        async ({ instanceId, path: top }) => {
          const below = posix.resolve("/", query.path);
          return work({ ...query, call, instanceId, top, path: below === "/" ? top : top + below });
        },
      ),
    );
  };
}

const ownerOf = ({ uid = USUAL_ID, gid = USUAL_ID }: Place) => `${uid}:${gid}`;

async function statOf(place: Place) {
  return required((await list(place, { itself: true }))[0], "the entry of a path");
}

async function list(
  { call, instanceId, path, top }: Place,
  asked: { itself?: boolean; depth?: number },
) {
  const found: PathEntry[] = [];
  for await (const { entries } of call.adapter.node.listDirectory(
    { instanceId, path, ...asked },
    call,
  )) {
    if (found.push(...entries) > MAX_ENTRIES)
      throw refusal(
        Code.FailedPrecondition,
        `The folder holds more than ${MAX_ENTRIES} entries. List less deeply.`,
      );
  }
  return found
    .sort((a, b) => (a.path < b.path ? -1 : 1))
    .map(({ path: whole, type, sizeBytes, mode, uid, gid, modifiedAt, symlinkTarget }) => {
      const mtime = modifiedAt ? timestampDate(modifiedAt) : new Date(0);
      const own = whole.slice(top.length) || "/";
      return {
        ...{
          name: posix.basename(own) || "/",
          path: own,
          type: TYPES[type] ?? "unknown",
          size: Number(sizeBytes),
        },
        ...{
          mode,
          uid,
          gid,
          mtime,
          atime: mtime,
          ctime: mtime,
          target: symlinkTarget || undefined,
        },
      };
    });
}
