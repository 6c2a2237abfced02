import type { IncomingMessage } from "node:http";
import { pipeline, Readable } from "node:stream";
import { createGunzip } from "node:zlib";
import { timestampDate } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { z } from "zod";
import { perform } from "../../client/operations.js";
import { invalid, notFound } from "../../core/errors.js";
import type { Adapter } from "../adapter.js";
import type { Routes } from "../control/call.js";
import { deleteSnapshot, hasImage } from "../control/templates.js";
import { refusal } from "../errors.js";
import {
  BUILD_LABELS,
  checkedName,
  DEFAULT_TAG,
  findTemplate,
  splitName,
  tagsOf,
  templateNameOf,
} from "./names.js";
import { Recipe } from "./recipe.js";
import { isReplaceable, putTag, runBuild } from "./run-build.js";

const UPLOAD_MS = 3_600_000;
const LOG_PAGE = 100;
const USUAL_DISK_MIB = 10_240;

const size = z.int().positive().optional();
const Tags = z
  .array(
    z
      .string()
      .toLowerCase()
      .regex(/^[\w.-]{1,100}$/, "A tag has letters, digits, dots, dashes and underscores"),
  )
  .max(64);
const BuildBody = z.strictObject({
  name: z.string(),
  tags: Tags.default([]),
  cpuCount: size,
  memoryMB: size,
  minFreeDiskMb: z.int().min(0).optional(),
});
const StatusQuery = z.strictObject({
  logsOffset: z.coerce.number().int().min(0).default(0),
  limit: z.coerce.number().int().min(0).default(LOG_PAGE),
});

const projectOf = async ({ node }: Adapter) => (await node.getProject({})).name;

export const BUILD_ROUTES: Routes = {
  async "POST /templates"({ adapter, body }) {
    const {
      name: given,
      tags: more,
      cpuCount: vcpu,
      memoryMB,
      minFreeDiskMb = 0,
    } = await body(BuildBody);
    const { name, tag } = checkedName(given);
    const asked = [...new Set([...(tag ? [tag] : []), ...more])];
    const tags = asked.length > 0 ? asked : [DEFAULT_TAG];
    for (const it of tags) await isReplaceable(adapter, templateNameOf(name, it));
    // The image's own files take none of an instance's disk.
    const diskMib =
      minFreeDiskMb > USUAL_DISK_MIB / 2
        ? BigInt(Math.ceil(1.1 * minFreeDiskMb) + USUAL_DISK_MIB)
        : 0n;
    const resources = { vcpu, memMib: BigInt(memoryMB ?? 0), diskMib };
    const build = adapter.builds.add({ project: await projectOf(adapter), name, tags, resources });
    const reply = {
      templateID: name,
      buildID: build.id,
      tags,
      names: [name],
      aliases: [name],
      public: false,
    };
    return { status: 202, body: reply };
  },

  async "GET /templates/ID/files/PART"({ adapter, key, request, url, part }) {
    // An upload costs little if the node has the files, and "barista gc" may have removed them.
    const ticket = adapter.tickets.seal({ key, path: url.pathname, stamp: Date.now() + UPLOAD_MS });
    const scheme =
      request.headers["x-forwarded-proto"] ?? ("encrypted" in request.socket ? "https" : "http");
    if (!/^\w{1,128}$/.test(part)) throw invalid("That is not the hash of some files.");
    return {
      status: 201,
      body: {
        present: false,
        url: `${scheme}://${request.headers.host}${url.pathname}?ticket=${ticket}`,
      },
    };
  },

  async "PUT /templates/ID/files/PART"({ adapter, request, ticket, part, signal }) {
    if (ticket && ticket.stamp < Date.now())
      throw refusal(Code.Unauthenticated, "The URL has expired. Build again.");
    const { digest } = await adapter.node.uploadFiles(tarIn(request), { signal });
    adapter.builds.uploads.set(`${await projectOf(adapter)} ${part}`, digest);
    return { status: 200 };
  },

  async "POST /templates/ID/builds/PART"({ adapter, part, body }) {
    const recipe = await body(Recipe);
    const build = adapter.builds.get(await projectOf(adapter), part);
    // An SDK sends a request again if its answer was lost.
    if (build.status === "waiting") {
      build.status = "building";
      void runBuild(adapter, build, recipe);
    }
    return { status: 202 };
  },

  async "GET /templates/ID/builds/PART/status"({ adapter, part, query }) {
    const { id, plan, status, log, step, failure } = adapter.builds.get(
      await projectOf(adapter),
      part,
    );
    const { logsOffset, limit } = query(StatusQuery);
    const logEntries = log.slice(logsOffset, logsOffset + limit);
    const reason =
      status === "error" ? { message: failure, step, logEntries: log.slice(-LOG_PAGE) } : undefined;
    const logs = logEntries.map(({ message }) => message);
    return { body: { templateID: plan.name, buildID: id, status, logEntries, logs, reason } };
  },

  async "GET /templates/aliases/ID"({ adapter, id }) {
    const split = splitName(id);
    const isThere =
      (await findTemplate(adapter, id)) ||
      (split && !split.tag && (await tagsOf(adapter, split.name)).length > 0) ||
      (await hasImage(adapter, id));
    if (!isThere) throw notFound(`There is no template "${id}".`);
    return { body: { templateID: split?.name ?? id, public: false } };
  },

  async "POST /templates/tags"({ adapter, body }) {
    const { target, tags } = await body(z.strictObject({ target: z.string(), tags: Tags.min(1) }));
    const { labels = {}, snapshot } = (await findTemplate(adapter, target)) ?? {};
    const buildID = labels[BUILD_LABELS.build];
    if (!buildID) throw notFound(`There is no build "${target}".`);
    for (const tag of tags) await putTag(adapter, snapshot?.snapshotId ?? "", tag, labels);
    return { status: 201, body: { buildID, tags } };
  },

  async "DELETE /templates/tags"({ adapter, body }) {
    const { name, tags } = await body(z.strictObject({ name: z.string(), tags: Tags }));
    const present = await tagsOf(adapter, checkedName(name).name);
    if (present.length === 0) throw notFound(`There is no template "${name}".`);
    await remove(
      adapter,
      present.filter(({ labels }) => tags.includes(labels[BUILD_LABELS.tag] ?? "")),
    );
    return {};
  },

  async "GET /templates/ID/tags"({ adapter, id }) {
    const present = await tagsOf(adapter, checkedName(id).name);
    if (present.length === 0) throw notFound(`There is no template "${id}".`);
    const body = present.map(({ labels, createdAt }) => ({
      tag: labels[BUILD_LABELS.tag],
      buildID: labels[BUILD_LABELS.build],
      createdAt: createdAt && timestampDate(createdAt),
    }));
    return { body };
  },

  async "DELETE /templates/ID"({ adapter, id }) {
    const built = await tagsOf(adapter, id.toLowerCase());
    await (built.length > 0 ? remove(adapter, built) : deleteSnapshot(adapter, id));
    return {};
  },
};

async function remove({ connection }: Adapter, templates: { name: string }[]): Promise<void> {
  for (const { name } of templates) await perform(connection, "deleteTemplate", { name });
}

/** The SDKs say nowhere whether they have gzipped the archive. */
async function* tarIn(request: IncomingMessage) {
  const chunks: AsyncIterator<Buffer> = request.iterator({ destroyOnReturn: false });
  const first: Buffer = (await chunks.next()).value ?? Buffer.alloc(0);
  async function* whole() {
    yield first;
    yield* { [Symbol.asyncIterator]: () => chunks };
  }
  const body =
    first[0] === 0x1f ? pipeline(Readable.from(whole()), createGunzip(), () => {}) : whole();
  for await (const chunk of body) yield { chunk };
}
