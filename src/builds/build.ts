// Builds the stages that the target needs, one instruction after another.
import { invalid } from "../core/errors.js";
import { imageNameOf } from "../core/image-source.js";
import type { BuildImageRequest } from "../gen/barista/node/v1alpha1/node_pb.js";
import { OCI_ARCH } from "../host/machine.js";
import { EMPTY_CONFIG } from "../images/image-config.js";
import type { StoredImage } from "../images/image-store.js";
import { digestFor } from "../images/made-images.js";
import { Tree, treePath } from "../images/tree.js";
import { configured } from "./configure.js";
import { makeFolders, ownerIn } from "./copy-files.js";
import { copyStep } from "./copy-step.js";
import {
  checkLength,
  Dockerfile,
  failureAt,
  flagValues,
  type Instruction,
  type Stage,
} from "./dockerfile.js";
import { runStep } from "./run-step.js";
import type { BuiltStage, Events } from "./stage.js";
import type { StepContext } from "./step.js";
import type { Workshop } from "./workshop.js";

const PLATFORM = `linux/${OCI_ARCH}`;
const DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const PLATFORM_ARGS = Object.fromEntries(
  ["TARGET", "BUILD"].flatMap((side) => [
    [`${side}PLATFORM`, PLATFORM],
    [`${side}OS`, "linux"],
    [`${side}ARCH`, OCI_ARCH],
  ]),
);

export class Build {
  readonly #dockerfile: Dockerfile;
  readonly #built = new Map<Stage, BuiltStage>();
  #globalArgs: Record<string, string> = PLATFORM_ARGS;

  constructor(
    private readonly request: BuildImageRequest,
    private readonly workshop: Workshop,
  ) {
    request.name = imageNameOf(request.name);
    this.#dockerfile = new Dockerfile(request.dockerfile);
  }

  async *run(): Events<void> {
    const { stages, globalArgs } = this.#dockerfile;
    const { target, name } = this.request;
    const last = target ? stages.find((it) => it.name === target.toLowerCase()) : stages.at(-1);
    if (!last) throw invalid(`The Dockerfile has no stage "${target}".`);
    for (const instruction of globalArgs)
      this.#globalArgs = this.#declared(instruction, this.#globalArgs, this.#globalArgs);
    yield { case: "image", value: await this.workshop.publish(yield* this.#stage(last), name) };
  }

  async *#stage(stage: Stage): Events<BuiltStage> {
    let built = this.#built.get(stage);
    if (built) return built;
    let instruction = stage.from;
    try {
      built = yield* this.#base(stage);
      for (instruction of stage.instructions) {
        // The stages that this copies from are reported first, so that no step comes inside another.
        for (const name of flagValues(instruction, "from", this.#lexerOf(built))) {
          const earlier = this.#earlierStage(stage, name);
          if (earlier) yield* this.#stage(earlier);
        }
        yield stepOf(instruction);
        built = yield* this.#apply(stage, built, instruction);
        checkLength(JSON.stringify([built.config, built.args]));
      }
    } catch (error) {
      throw failureAt(instruction, error);
    }
    this.#built.set(stage, built);
    return built;
  }

  async *#base(stage: Stage): Events<BuiltStage> {
    const lexer = this.#dockerfile.lexer(this.#globalArgs);
    const name = lexer.processWord(stage.from.args[0] ?? "");
    const [platform = PLATFORM] = flagValues(stage.from, "platform", lexer);
    if (!platform.startsWith(PLATFORM)) throw invalid(`This node builds only for ${PLATFORM}.`);
    const earlier = this.#earlierStage(stage, name);
    const inherited = earlier && (yield* this.#stage(earlier));
    yield stepOf(stage.from);
    if (inherited) return inherited;
    const files =
      name === "scratch"
        ? await this.workshop.make(undefined, digestFor("scratch"))
        : await this.#pull(name);
    const { onBuild, ...config } = { ...EMPTY_CONFIG, ...files.config };
    if (onBuild?.length) throw invalid(`${name} has ONBUILD instructions, which are not served.`);
    return { files, config: { ...config, env: { PATH: DEFAULT_PATH, ...config.env } }, args: {} };
  }

  async *#apply(stage: Stage, built: BuiltStage, instruction: Instruction): Events<BuiltStage> {
    const { request, workshop } = this;
    const lexer = this.#lexerOf(built);
    const step: StepContext = {
      ...{ instruction, request, workshop, lexer, stage: built },
      budget: this.#dockerfile.budget,
      documentLexer: this.#lexerOf(built, { keepsQuotes: true }),
      sourceNamed: (name) => this.#source(stage, name),
    };
    const { name } = instruction;
    if (name === "RUN") return { ...built, files: yield* runStep(step) };
    if (name === "COPY" || name === "ADD") return { ...built, files: yield* copyStep(step) };
    if (name === "ARG")
      return { ...built, args: this.#declared(instruction, built.args, built.config.env) };
    if (name === "HEALTHCHECK")
      yield { case: "warning", value: "HEALTHCHECK is left out. Give an instance --ready-cmd." };
    const before = stage.instructions.slice(0, stage.instructions.indexOf(instruction));
    const config = configured(
      built.config,
      instruction,
      lexer,
      before.some((it) => it.name === "CMD"),
    );
    return {
      ...built,
      config,
      files: name === "WORKDIR" ? yield* this.#withWorkdir({ ...built, config }) : built.files,
    };
  }

  async *#withWorkdir({ files, config: { workdir, user } }: BuiltStage): Events<StoredImage> {
    const [tree, path] = [new Tree(files.rootfs), treePath(workdir)];
    if ((await tree.stat(await tree.resolve(path)))?.isDirectory()) return files;
    return yield* this.workshop.derive(files, ["WORKDIR", workdir, user], async (to) =>
      makeFolders(to, path, await ownerIn(to, user)),
    );
  }

  async *#source(stage: Stage, name?: string): ReturnType<StepContext["sourceNamed"]> {
    const { context, namedContexts } = this.request;
    const earlier = name && this.#earlierStage(stage, name);
    if (earlier) return { image: (yield* this.#stage(earlier)).files, isContext: false };
    if (name && !Object.hasOwn(namedContexts, name))
      return { image: await this.#pull(name), isContext: false };
    return {
      image: await this.workshop.context((name ? namedContexts[name] : context) ?? ""),
      isContext: true,
    };
  }

  #pull(name: string): Promise<StoredImage> {
    return this.workshop.pull(name, !this.request.pull);
  }

  #earlierStage(stage: Stage, name: string): Stage | undefined {
    const { stages } = this.#dockerfile;
    return stages
      .slice(0, stages.indexOf(stage))
      .find((it, index) => it.name === name.toLowerCase() || String(index) === name);
  }

  /** The request's value comes before the default, and that before the value of an ARG above the first stage. */
  #declared({ args }: Instruction, earlier: Record<string, string>, env: Record<string, string>) {
    const declared = { ...earlier };
    for (const [name = "", fallback] of args.map((it) => it.split(/=(.*)/s))) {
      const own = fallback && this.#dockerfile.lexer({ ...declared, ...env }).processWord(fallback);
      const value = this.request.buildArgs[name] ?? own ?? declared[name] ?? this.#globalArgs[name];
      if (typeof value === "string") declared[name] = value;
    }
    return declared;
  }

  #lexerOf({ args, config }: BuiltStage, options?: { keepsQuotes: boolean }) {
    return this.#dockerfile.lexer({ ...args, ...config.env }, options);
  }
}

function stepOf({ startLine, original }: Instruction) {
  return { case: "step", value: { line: startLine, text: original } } as const;
}
