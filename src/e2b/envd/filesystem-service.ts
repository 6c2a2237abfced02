import { posix } from "node:path";
import { Code, type ServiceImpl } from "@connectrpc/connect";
import { invalid } from "../../core/errors.js";
import { fromConnectError } from "../../core/wire-errors.js";
import { PathChangeKind } from "../../gen/barista/types/v1alpha1/types_pb.js";
import { EventType, type Filesystem, type WatchRequest } from "../../gen/e2b/filesystem_pb.js";
import { ignoring, refusal } from "../errors.js";
import { type Caller, callerOf, pathFor } from "./caller.js";
import { entriesIn, entryAt } from "./entries.js";
import { withKeepalive } from "./keepalive.js";
import type { Watchers, WatchReply } from "./watchers.js";

type Context = Parameters<typeof callerOf>[0];

const EVENT_TYPES: Partial<Record<PathChangeKind, EventType>> = {
  [PathChangeKind.CREATED]: EventType.CREATE,
  [PathChangeKind.WRITTEN]: EventType.WRITE,
  [PathChangeKind.REMOVED]: EventType.REMOVE,
  [PathChangeKind.MOVED_FROM]: EventType.RENAME,
  [PathChangeKind.MOVED_TO]: EventType.CREATE,
  [PathChangeKind.ATTRIBUTES]: EventType.CHMOD,
};

/** The user decides where a relative path starts and who owns what is new, but limits nothing. */
export const filesystemService = (watchers: Watchers): ServiceImpl<typeof Filesystem> => ({
  async stat(request, context) {
    const { caller, path } = await locate(context, request.path);
    return { entry: await entryAt(caller, path) };
  },

  async listDir(request, context) {
    const { caller, path } = await locate(context, request.path);
    return { entries: await entriesIn(caller, path, request.depth) };
  },

  async makeDir(request, context) {
    const { caller, user, path } = await locate(context, request.path);
    if (await caller.makeFolders(user, path)) return { entry: await entryAt(caller, path) };
    throw refusal(Code.AlreadyExists, `The folder "${path}" exists already.`);
  },

  async move(request, context) {
    const { caller, user, path: source } = await locate(context, request.source);
    const destination = pathFor(user, request.destination);
    // A missing source must fail before any folder is made.
    await entryAt(caller, source);
    await caller.makeFolders(user, posix.dirname(destination));
    await move(caller, source, destination);
    return { entry: await entryAt(caller, destination) };
  },

  async remove(request, context) {
    if (!request.path) throw invalid("Name the path to remove. An empty one is the home folder.");
    const { caller, path } = await locate(context, request.path);
    const { node, instanceId, options } = caller;
    await node.removePath({ instanceId, path, recursive: true }, options);
    return {};
  },

  watchDir(request, context) {
    const ping: WatchReply = { event: { case: "keepalive", value: {} } };
    return withKeepalive(context, watch(request, context), ping);
  },

  async createWatcher(request, context) {
    const { instanceId } = callerOf(context);
    return {
      watcherId: await watchers.add(instanceId, (signal) => watch(request, { ...context, signal })),
    };
  },

  getWatcherEvents: ({ watcherId }, context) => ({
    events: watchers.take(callerOf(context).instanceId, watcherId),
  }),

  removeWatcher({ watcherId }, context) {
    watchers.remove(callerOf(context).instanceId, watcherId);
    return {};
  },
});

async function locate(context: Context, given: string) {
  const caller = callerOf(context);
  const user = await caller.user();
  return { caller, user, path: pathFor(user, given) };
}

/** Here /tmp is a file system of its own, unlike on E2B, so a move may have to copy. */
async function move({ node, instanceId, options }: Caller, source: string, destination: string) {
  try {
    await node.movePath({ instanceId, source, destination }, options);
  } catch (caught) {
    if (fromConnectError(caught).code !== Code.FailedPrecondition) throw caught;
    const value = { instanceId, cmd: ["mv", "-fT", source, destination], user: "0", workdir: "/" };
    async function* start() {
      yield { frame: { case: "start", value } as const };
    }
    for await (const { frame } of node.exec(start(), options)) {
      if (frame.case === "exit" && frame.value.code !== 0) throw caught;
    }
  }
}

async function* watch(request: WatchRequest, context: Context): AsyncGenerator<WatchReply> {
  const { caller, path: folder } = await locate(context, request.path);
  const { node, instanceId, options } = caller;
  const { recursive, includeEntry } = request;
  for await (const { changes } of node.watchPath(
    { instanceId, path: folder, recursive },
    options,
  )) {
    if (changes.length === 0) yield { event: { case: "start", value: {} } };
    for (const { kind, path } of changes) {
      const type = EVENT_TYPES[kind];
      if (!type) {
        const message = `"${folder}" changed faster than its events were read, and some are lost. List it, and watch it again.`;
        throw refusal(Code.DataLoss, message);
      }
      const hasEntry = includeEntry && type !== EventType.REMOVE && type !== EventType.RENAME;
      const entry = hasEntry
        ? await entryAt(caller, path).catch(ignoring(Code.NotFound))
        : undefined;
      const value = { name: posix.relative(folder, path), type, entry };
      yield { event: { case: "filesystem", value } };
    }
  }
}
