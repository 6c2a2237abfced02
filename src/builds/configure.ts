// The instructions that change an image's configuration, and none of its files.
import { posix } from "node:path";
import { invalid } from "../core/errors.js";
import type { ImageConfig } from "../images/image-config.js";
import type { Instruction, Lexer } from "./dockerfile.js";

/** The program and the arguments of RUN, CMD or ENTRYPOINT. */
export function commandOf({ json, args }: Pick<Instruction, "json" | "args">, config: ImageConfig) {
  return json ? args : [...(config.shell ?? ["/bin/sh", "-c"]), args.join(" ")];
}

/** `hasOwnCmd` says whether the stage has had a CMD. One that it has inherited goes with its ENTRYPOINT. */
export function configured(
  config: ImageConfig,
  instruction: Instruction,
  lexer: Lexer,
  hasOwnCmd: boolean,
): ImageConfig {
  const { name, args, json } = instruction;
  const word = () => lexer.processWord(args.join(" "));
  const words = () => args.flatMap((it) => (json ? lexer.processWord(it) : lexer.processWords(it)));
  const pairs = () => {
    // The parser gives a key, a value and a separator for each.
    const keys = args.filter((_, n) => n % 3 === 0).map((it) => lexer.processWord(it));
    if (keys.includes("")) throw invalid("A name is empty. Write KEY=VALUE.");
    return Object.fromEntries(
      keys.map((key, n) => [key, lexer.processWord(args[3 * n + 1] ?? "")]),
    );
  };
  const changes: Record<string, () => Partial<ImageConfig>> = {
    CMD: () => ({ cmd: commandOf(instruction, config) }),
    ENTRYPOINT: () => ({
      entrypoint: commandOf(instruction, config),
      cmd: hasOwnCmd ? config.cmd : [],
    }),
    ENV: () => ({ env: { ...config.env, ...pairs() } }),
    EXPOSE() {
      const ports = words().map((it) => (it.includes("/") ? it.toLowerCase() : `${it}/tcp`));
      return { ports: [...(config.ports ?? []), ...ports] };
    },
    LABEL: () => ({ labels: { ...config.labels, ...pairs() } }),
    MAINTAINER: () => ({
      labels: { ...config.labels, "org.opencontainers.image.authors": args.join(" ") },
    }),
    SHELL() {
      if (!json || args.length === 0) throw invalid('Write it as in SHELL ["/bin/bash", "-c"].');
      return { shell: args };
    },
    STOPSIGNAL: () => ({ stopSignal: word() }),
    USER: () => ({ user: word() }),
    VOLUME: () => ({ volumes: [...(config.volumes ?? []), ...words()] }),
    WORKDIR: () => ({ workdir: posix.resolve("/", config.workdir, word()) }),
  };
  return { ...config, ...changes[name]?.() };
}
