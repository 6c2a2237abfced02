// RUN. The command is not trusted, so it runs in an instance of its own, which is then committed.
import { Code } from "@connectrpc/connect";
import { perform } from "../client/operations.js";
import { chompHeredocContent, parseHeredoc } from "../core/docker-syntax.js";
import { BaristaError, invalid } from "../core/errors.js";
import { BUILD_LABEL } from "../core/helper-labels.js";
import { newId } from "../core/ids.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { StoredImage } from "../images/image-store.js";
import { digestFor } from "../images/made-images.js";
import { Tree } from "../images/tree.js";
import { commandOf } from "./configure.js";
import { flagValues } from "./dockerfile.js";
import { addMounts, mountsOf, removeMounts } from "./run-mounts.js";
import type { Events } from "./stage.js";
import type { StepContext } from "./step.js";

/** A script with an interpreter of its own goes here, which is no part of any image. */
const SCRIPT_PATH = "/dev/shm/script";
/** As in Docker, these need no ARG and are no part of a step's key. */
const PROXY_ARG = /^(http|https|ftp|no|all)_proxy$/i;

interface Command {
  cmd: string[];
  script?: string;
  env: Record<string, string>;
  isOffline: boolean;
}

export async function* runStep(step: StepContext): Events<StoredImage> {
  const { instruction, stage, request, workshop, lexer } = step;
  const network = flagValues(instruction, "network", lexer).at(-1) ?? "default";
  if (network !== "default" && network !== "none")
    throw invalid(
      `RUN --network=${network} is not served. Give "barista build" --allow-host or --allow-net.`,
    );
  const command = {
    ...commandIn(step),
    env: { ...stage.args, ...stage.config.env },
    isOffline: network === "none",
  };
  const mounts = yield* mountsOf(step);
  const { user, workdir } = stage.config;
  const key = digestFor(
    stage.files.digest,
    command,
    user,
    workdir,
    mounts.map((it) => it.key),
  );
  const isForced = request.noCacheFromLine > 0 && instruction.startLine >= request.noCacheFromLine;
  const known = isForced ? undefined : await workshop.cached(key);
  if (known) {
    yield { case: "cached", value: true };
    return known;
  }

  const changed = (image: StoredImage, change: Parameters<typeof workshop.make>[2]) =>
    mounts.length > 0 ? workshop.make(image, digestFor(newId()), change) : image;
  const input = await changed(stage.files, (tree, signal) => addMounts(mounts, tree, signal));
  const output = yield* workshop.withRunnable(input, (image) => runIn(image, command, step));
  const before = new Tree(stage.files.rootfs);
  const result = await changed(output, (tree, signal) =>
    removeMounts(mounts, before, tree, signal),
  );
  await workshop.cache(key, result);
  return result;
}

function commandIn({ instruction, stage }: StepContext): Pick<Command, "cmd" | "script"> {
  const { args, heredocs } = instruction;
  const [only] = heredocs;
  const inShell = (line: string) => ({
    cmd: commandOf({ json: false, args: [line] }, stage.config),
  });
  if (!only) return { cmd: commandOf(instruction, stage.config) };
  const line = args.join(" ").trim();
  // The shell reads the documents of a longer line by itself.
  if (heredocs.length > 1 || /\s/.test(line.replace(/^<<-?\s+/, "")) || !parseHeredoc(line))
    return inShell(
      [`${line}\n`, ...heredocs.map(({ content, name }) => `${content}${name}\n`)].join(""),
    );
  const script = only.chomp ? chompHeredocContent(only.content) : only.content;
  return script.startsWith("#!") ? { cmd: [SCRIPT_PATH], script } : inShell(script);
}

async function* runIn(
  image: StoredImage,
  command: Command,
  step: StepContext,
): Events<StoredImage> {
  const { request, stage, workshop } = step;
  const { connection, signal } = workshop;
  const instanceId = newId();
  const spec = {
    instanceId,
    template: { oci: { image: `build-step@${image.digest}`, digest: image.digest } },
    resources: request.resources,
    network: command.isOffline ? { none: true } : request.network,
    process: { bare: true, workdir: stage.config.workdir },
    labels: { [BUILD_LABEL]: request.name },
  };
  try {
    // These are waited for whatever becomes of the client, so that the destroy finds the instance.
    await perform(connection, "createInstance", { spec, policy: { standbySeconds: 0 } });
    await perform(connection, "startInstance", { instanceId }, { signal });
    yield* execute(instanceId, command, step);
    await perform(connection, "stopInstance", { instanceId }, { signal });
    const committed = await perform(
      connection,
      "commitInstance",
      { source: instanceId },
      { signal },
    );
    return await workshop.context(committed.image?.digest ?? "");
  } finally {
    await perform(connection, "destroyInstance", { instanceId }).catch(() => {});
  }
}

async function* execute(instanceId: string, command: Command, step: StepContext): Events<void> {
  const { connection, signal } = step.workshop;
  const { user, workdir } = step.stage.config;
  const proxies = Object.entries(step.request.buildArgs).filter(([name]) => PROXY_ARG.test(name));
  const env = { ...Object.fromEntries(proxies), ...command.env };
  async function* upload(script: string) {
    yield {
      frame: { case: "open", value: { instanceId, path: SCRIPT_PATH, mode: 0o755 } },
    } as const;
    yield { frame: { case: "chunk", value: Buffer.from(script) } } as const;
  }
  async function* start() {
    const value = { instanceId, cmd: command.cmd, env, user: user || "0", workdir: workdir || "/" };
    yield { frame: { case: "start", value } as const };
  }

  if (command.script) await connection.rpc.writeFile(upload(command.script), { signal });
  for await (const { frame } of connection.stream(signal, (call) =>
    connection.rpc.exec(start(), call),
  )) {
    if (frame.case === "stdout" || frame.case === "stderr")
      yield { case: "output", value: frame.value };
    if (frame.case !== "exit" || frame.value.code === 0) continue;
    const { code, killReason } = frame.value;
    const advice = killReason
      ? `It was killed, for a limit of its instance's. Give the build a larger --mem-mib.`
      : "Its output says why.";
    throw new BaristaError(ErrorReason.UNSPECIFIED, `The command ended with ${code}. ${advice}`, {
      code: Code.FailedPrecondition,
    });
  }
}
