// A template of E2B's is an image, and then the memory of a sandbox in which its start command runs.

import { setTimeout } from "node:timers/promises";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { perform } from "../../client/operations.js";
import { invalid, messageOf, notFound } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { required } from "../../core/required.js";
import {
  type Hooks,
  type OciImageRef,
  type Template,
  TtlAction,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "../adapter.js";
import { hasImage } from "../control/templates.js";
import { refusal } from "../errors.js";
import { LABELS } from "../sandbox.js";
import type { Build } from "./builds.js";
import { BUILD_LABELS, findTemplate, templateNameOf } from "./names.js";
import { dockerfileOf, inShell, type Recipe } from "./recipe.js";

const READY_TIMEOUT_MS = 600_000;
const READY_GAP_MS = 250;
const USER_LABEL = "e2b.user";
const READY_LABEL = "e2b.ready";
/** What the SDKs build on if they are told nothing. The node's own `base` stands for it, if there is one. */
const DEFAULT_IMAGE = "e2bdev/base";
/** This ends the sandbox of a build whose node has died. Each of the build's calls puts it off. */
const POLICY = { ttlSeconds: 600n, ttlAction: TtlAction.DESTROY };

/** It never rejects: the build's status has the outcome. */
export async function runBuild(adapter: Adapter, build: Build, recipe: Recipe): Promise<void> {
  try {
    const made = await buildImage(adapter, build, recipe);
    build.step = "finalize";
    await buildTemplate(adapter, build, made);
    build.status = "ready";
  } catch (error) {
    // The line is one of a Dockerfile that the user has never seen.
    build.failure = messageOf(error).replace(
      /^(\[\w+\] )?(Line \d+ of the Dockerfile, ".*": )?/,
      "",
    );
    build.note(build.failure, "error");
    build.status = "error";
  }
}

/** What a build begins with. */
interface Base {
  image: string;
  user?: string;
  workdir?: string;
  /** How the base's start command runs, if that is inherited. */
  start?: { user: string; workdir?: string; readyCmd: string[]; hooks?: Hooks };
}

async function baseOf(
  adapter: Adapter,
  { fromImage, fromTemplate, startCmd }: Recipe,
): Promise<Base> {
  const name = fromTemplate ?? (fromImage === DEFAULT_IMAGE ? "base" : "");
  const template = await findTemplate(adapter, name);
  if (template) {
    const { labels, hooks, process } = template;
    const { [USER_LABEL]: user, [LABELS.workdir]: workdir, [READY_LABEL]: ready } = labels;
    const readyCmd = ready ? JSON.parse(ready) : (process?.readyCmd ?? []);
    const start = { user: process?.user || "0", workdir: process?.workdir || "/", readyCmd, hooks };
    const image =
      (labels[BUILD_LABELS.build] && template.image?.image) || (await imageOf(adapter, template));
    return {
      image,
      user,
      workdir: workdir || undefined,
      start: fromTemplate && !startCmd ? start : undefined,
    };
  }
  if (name && (await hasImage(adapter, name))) return { image: name };
  if (fromImage) return { image: fromImage };
  throw notFound(`There is no template "${fromTemplate ?? ""}" to build on.`);
}

/** Only the snapshot has the files of a template that was not built here. */
async function imageOf(adapter: Adapter, { name, snapshot }: Template): Promise<string> {
  const { connection, node } = adapter;
  const image = `e2b-bases/${name}:${snapshot?.snapshotId}`;
  if (await hasImage(adapter, image)) return image;
  const names = (await node.listImages({})).images.flatMap((it) => it.names);
  for (const earlier of names.filter((it) => it.includes(`/e2b-bases/${name}:`)))
    await perform(connection, "removeImage", { image: earlier }).catch(() => {});
  await perform(connection, "commitInstance", { source: snapshot?.snapshotId, name: image });
  return image;
}

async function buildImage(adapter: Adapter, build: Build, recipe: Recipe) {
  const { project, name, resources } = build.plan;
  const { image: base, start, ...inherited } = await baseOf(adapter, recipe);
  const { stepOfLine, user, workdir, ...dockerfile } = dockerfileOf(recipe, base, {
    ...inherited,
    hasStartCmd: !!start,
  });
  const hashes = recipe.steps.flatMap(({ filesHash }) => filesHash ?? []);
  const namedContexts = Object.fromEntries(
    hashes.map((it) => [it, adapter.builds.uploads.get(`${project} ${it}`) ?? ""]),
  );
  const request = {
    ...dockerfile,
    namedContexts,
    resources,
    name: `e2b-builds/${templateNameOf(name)}`,
  };
  let image: OciImageRef | undefined;
  build.note(`FROM ${base}`);
  for await (const { event } of adapter.node.buildImage(request, build)) {
    const number = event.case === "step" ? (stepOfLine[event.value.line] ?? 0) : 0;
    if (number > 0 && String(number) !== build.step) {
      build.step = String(number);
      const { type, args } = required(recipe.steps[number - 1], "the step of a line");
      build.note(`[${number}/${recipe.steps.length}] ${type} ${args.join(" ")}`);
    }
    if (event.case === "output") build.note(Buffer.from(event.value).toString());
    if (event.case === "cached") build.note("CACHED");
    if (event.case === "image") image = event.value;
  }
  const readyCmd = recipe.readyCmd ? inShell(recipe.readyCmd, !!workdir) : (start?.readyCmd ?? []);
  return { image, user, workdir, start, readyCmd };
}

async function buildTemplate(
  adapter: Adapter,
  build: Build,
  made: Awaited<ReturnType<typeof buildImage>>,
) {
  const { connection } = adapter;
  const { name, tags, resources } = build.plan;
  const instanceId = newId();
  const own = {
    [USER_LABEL]: made.user,
    [LABELS.workdir]: made.workdir ?? "",
    [READY_LABEL]: JSON.stringify(made.readyCmd),
  };
  const spec = {
    instanceId,
    resources,
    labels: own,
    template: { oci: made.image },
    process: { staysUp: true, user: made.start?.user, workdir: made.start?.workdir },
    hooks: made.start?.hooks,
  };
  try {
    await perform(
      connection,
      "runInstance",
      { source: { case: "create", value: { spec, policy: POLICY } } },
      build,
    );
    if (made.readyCmd.length > 0) await untilReady(adapter, build, instanceId, made.readyCmd);
    // What is started from the template would inherit the TTL, but not a deadline.
    const deadline = timestampFromMs(Date.now() + READY_TIMEOUT_MS);
    await adapter.node.updateInstance({
      instanceId,
      policy: { deadline, deadlineAction: TtlAction.DESTROY },
      updateMask: { paths: ["ttl_seconds", "deadline", "deadline_action"] },
    });
    let source = instanceId;
    for (const tag of tags) {
      const labels = { ...own, [BUILD_LABELS.name]: name, [BUILD_LABELS.build]: build.id };
      source = await putTag(adapter, source, tag, labels);
    }
  } finally {
    await perform(connection, "destroyInstance", { instanceId }).catch(() => {});
  }
}

/** Gives the id of the template's snapshot. */
export async function putTag(
  adapter: Adapter,
  source: string,
  tag: string,
  labels: Record<string, string>,
): Promise<string> {
  const name = templateNameOf(labels[BUILD_LABELS.name] ?? "", tag);
  return adapter.turns.take(`snapshot ${name}`, async () => {
    const replace = await isReplaceable(adapter, name);
    const request = { name, source, replace, labels: { ...labels, [BUILD_LABELS.tag]: tag } };
    return (await perform(adapter.connection, "createTemplate", request)).snapshotId;
  });
}

/** Says whether the node has a template of this name, and throws if a build may not replace that. */
export async function isReplaceable({ node }: Adapter, name: string): Promise<boolean> {
  const [namesake] = (await node.listTemplates({ name })).templates;
  if (!namesake || namesake.labels[BUILD_LABELS.build]) return !!namesake;
  const message = `"${name}" names a template that this API has not built, and cannot replace. Choose another name.`;
  throw refusal(Code.AlreadyExists, message);
}

/** A ready command of E2B's may take any time, unlike an instance's own. */
async function untilReady(
  { node }: Adapter,
  build: Build,
  instanceId: string,
  cmd: string[],
): Promise<void> {
  const timeout = AbortSignal.timeout(READY_TIMEOUT_MS);
  const signal = AbortSignal.any([build.signal, timeout]);
  async function* start() {
    yield { frame: { case: "start", value: { instanceId, cmd } } as const };
  }
  build.note("Waiting for the ready command to pass");
  try {
    for (; ; await setTimeout(READY_GAP_MS, undefined, { signal })) {
      for await (const { frame } of node.exec(start(), { signal })) {
        if (frame.case === "exit" && frame.value.code === 0) return;
      }
    }
  } catch (error) {
    if (!timeout.aborted) throw error;
    for await (const { data } of node.readLogs({ instanceId }))
      build.note(Buffer.from(data).toString());
    throw invalid(
      `The ready command has not passed in ${READY_TIMEOUT_MS / 1000} s. The log has the start command's output.`,
    );
  }
}
