// The one place that decides what a caller may ask of Contract A. Each call that it lets through gets a
// service whose journal shows only what that caller may see.
import { realpath, stat } from "node:fs/promises";
import { type DescMessage, isMessage, type Message } from "@bufbuild/protobuf";
import { reflect } from "@bufbuild/protobuf/reflect";
import type { HandlerContext, ServiceImpl } from "@connectrpc/connect";
import { forbidden, invalid } from "../core/errors.js";
import { isLocalForm } from "../core/image-source.js";
import { NO_PROJECT } from "../core/projects.js";
import { required } from "../core/required.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { NetworkPolicySchema } from "../gen/barista/node/v1alpha1/network_pb.js";
import {
  CreateInstanceRequestSchema,
  NodeAgent,
  OciImageRefSchema,
  PullImageRequestSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { Grant } from "../gen/barista/node/v1alpha1/projects_pb.js";
import { MountSchema } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import { chooseRuntime } from "../instances/admission/spec-checks.js";
import type { Network } from "../network/network.js";
import {
  checkHostFolders,
  checkHostPath,
  checkOpenings,
  requireGrant,
} from "../projects/privileges.js";
import { type ApiNeeds, nodeService } from "./node-service.js";
import { callerOfCall } from "./server.js";

type Service = ServiceImpl<typeof NodeAgent>;
export type GuardNeeds = ApiNeeds & { network?: Pick<Network, "subnet"> };

/**
 * The least that each call takes: any key, a key that is not read-only, or an administrator.
 * A call on the whole node takes one too, and is never narrowed to a project.
 */
export const ACCESS: Record<keyof Service, "read" | "write" | "admin" | "node"> = {
  getNodeInfo: "read",
  getStats: "read",
  getDiskUsage: "node",
  drainNode: "node",
  listNodes: "node",
  moveInstance: "admin",
  recoverInstance: "admin",
  backUpInstance: "write",
  pullImage: "write",
  uploadImage: "write",
  uploadFiles: "write",
  buildImage: "write",
  commitInstance: "write",
  pushImage: "write",
  listImages: "read",
  removeImage: "write",
  collectGarbage: "node",
  createInstance: "write",
  runInstance: "write",
  startInstance: "write",
  stopInstance: "write",
  pauseInstance: "write",
  resumeInstance: "write",
  checkpointInstance: "write",
  forkInstance: "write",
  destroyInstance: "write",
  resizeInstance: "write",
  updateInstance: "write",
  setWake: "write",
  keepAwake: "write",
  // Its token opens the instance's ports.
  getEndpoint: "write",
  forward: "write",
  getInstance: "read",
  waitUntilReady: "read",
  listInstances: "read",
  createSnapshot: "write",
  listSnapshots: "read",
  deleteSnapshot: "write",
  createTemplate: "write",
  buildTemplate: "write",
  listTemplates: "read",
  deleteTemplate: "write",
  createVolume: "write",
  listVolumes: "read",
  deleteVolume: "write",
  exportCapsule: "write",
  importCapsule: "write",
  deleteCapsule: "write",
  getCapsule: "read",
  listCapsules: "read",
  // A capsule has its instance's memory and token.
  downloadCapsule: "write",
  uploadCapsule: "write",
  getOperation: "read",
  watchOperation: "read",
  watchEvents: "read",
  exec: "write",
  listProcesses: "read",
  signalProcess: "write",
  feedProcess: "write",
  readLogs: "read",
  readFile: "read",
  writeFile: "write",
  statPath: "read",
  listDirectory: "read",
  makeDirectory: "write",
  makeSymlink: "write",
  movePath: "write",
  changePath: "write",
  removePath: "write",
  watchPath: "read",
  getUser: "read",
  listConnections: "read",
  setSecret: "write",
  deleteSecret: "write",
  listSecrets: "read",
  createKey: "admin",
  listKeys: "admin",
  deleteKey: "admin",
  getProject: "read",
  setQuota: "admin",
  getUsage: "read",
  createConsoleLink: "read",
};

export function guardedService(needs: GuardNeeds): Service {
  function guard(name: keyof Service) {
    const { input, methodKind } = NodeAgent.method[name];
    // An upload's local form names a file of the client's. A build makes calls of its own, which are checked.
    const needsGrants = methodKind === "unary" && ACCESS[name] === "write";
    return (request: Message, context: HandlerContext) => {
      const given = required(context.values.get(callerOfCall), "a call's caller");
      checkAccess(given, name);
      const caller =
        ACCESS[name] === "node" ? { ...given, project: NO_PROJECT, seesAll: true } : given;
      const own = { ...needs, journal: needs.journal.within(caller) };
      const signal = needs.keys.whileValid(caller, context.signal);
      const call = nodeService(own, caller)[name] as (
        request: Message,
        context: HandlerContext,
      ) => unknown;
      const serve = () => call(request, { ...context, signal });
      return needsGrants ? checkGrants(own, caller, input, request).then(serve) : serve();
    };
  }
  const names = Object.keys(ACCESS) as (keyof Service)[];
  return Object.fromEntries(names.map((name) => [name, guard(name)])) as unknown as Service;
}

function checkAccess({ isAdmin, seesAll, readOnly }: Caller, name: keyof Service): void {
  const method = NodeAgent.method[name].name;
  if (["admin", "node"].includes(ACCESS[name]) && !isAdmin)
    throw forbidden(`${method} is for the node's administrator. Use its unix socket or its token.`);
  // Its operation is in no project, so this caller could not follow it.
  if (name === "collectGarbage" && !seesAll)
    throw invalid("Garbage is collected for the whole node. Leave out --project.");
  if (ACCESS[name] === "write" && readOnly)
    throw forbidden(`This key is read-only, and may not call ${method}. Use a full key.`);
}

/** It goes by the types of a request's parts, so a new call that takes one of them is covered too. */
async function checkGrants(
  needs: GuardNeeds,
  caller: Caller,
  schema: DescMessage,
  request: Message,
) {
  for (const part of partsOf(schema, request)) {
    if (isMessage(part, NetworkPolicySchema)) {
      await checkOpenings(caller, part, needs.network?.subnet.range);
    } else if (isMessage(part, MountSchema) && part.source.case === "hostPath") {
      checkHostFolders(caller, [part]);
      part.source.value = await realFolder(part.source.value);
    } else if (isMessage(part, PullImageRequestSchema)) {
      if (isLocalForm(part.image)) checkHostPath(caller, part.image);
    } else if (isMessage(part, OciImageRefSchema)) {
      const mayUse = caller.isAdmin || needs.journal.read.projects.hasImage(part.digest);
      const isHere = () => needs.images.get(part.digest).catch(() => undefined);
      if (isLocalForm(part.image) && !(mayUse && (await isHere())))
        checkHostPath(caller, part.image);
    } else if (isMessage(part, CreateInstanceRequestSchema) && !caller.isAdmin) {
      const { name, capabilities } = chooseRuntime(part, needs.sandboxes.runtimes);
      const what = `use the ${name} runtime, which does not wall off the network`;
      if (!capabilities.nodeNetwork) requireGrant(caller, Grant.UNWALLED_RUNTIMES, what);
    }
  }
}

/** The symlinks that a caller names are followed now, and none is ever again. */
async function realFolder(path: string): Promise<string> {
  const real = path.startsWith("/") && (await realpath(path).catch(() => undefined));
  if (real && (await stat(real)).isDirectory()) return real;
  throw invalid(
    `"${path}" is not the absolute path of a folder on the node's host. Make it first.`,
  );
}

function* partsOf(schema: DescMessage, message: Message): Generator<Message> {
  yield message;
  const fields = reflect(schema, message);
  for (const field of schema.fields) {
    if (field.fieldKind === "message" && fields.isSet(field)) {
      yield* partsOf(field.message, fields.get(field).message);
    } else if (field.fieldKind === "list" && field.listKind === "message") {
      for (const item of Reflect.get(message, field.localName)) yield* partsOf(field.message, item);
    }
  }
}
