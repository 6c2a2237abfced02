import { createHash } from "node:crypto";
import type { Resources } from "../gen/barista/node/v1alpha1/node_pb.js";

export interface Template {
  imageDigest: string;
  bundleRef: string;
  arch: string;
  resources: Resources;
}

/** Names all that a memory image depends on, except the processor. A tag is no part of it. */
export function templateHash({ imageDigest, bundleRef, arch, resources }: Template): string {
  const { vcpu, memMib, diskMib } = resources;
  const hash = createHash("sha256");
  for (const part of [imageDigest, bundleRef, arch, vcpu, memMib, diskMib].map(String)) {
    hash.update(`${Buffer.byteLength(part)}:${part}`);
  }
  return hash.digest("hex");
}

// The flags that name instructions which a program may have chosen to use. The other flags describe
// mitigations, power management and virtualisation, and change with microcode and kernel updates.
const INSTRUCTION_SET = new RegExp(
  `^(${[
    "mmx.*|s?sse.*|pni|avx.*|amx.*|fma4?|f16c|xop|bmi[12]|abm|adx|popcnt|movbe|movdir.*|cx16",
    "aes|vaes|v?pclmulqdq|sha.*|gfni|rdrand|rdseed|rdpid|rdtscp|xsave.*|fsgsbase|clflushopt|clwb",
    "lahf_lm|serialize|waitpkg|apx",
    "fp|fphp|asimd.*|pmull|crc32|atomics|sve.*|sme[0-9a-z]+(?<!smep)|sm[34]|i8mm|bf16|i?lrcpc",
    "jscvt|fcma|flagm2?|frint|pac[ag]|mops",
  ].join("|")})$`,
);

/** A processor's instruction sets, from the text of /proc/cpuinfo, with spaces between them. */
export function cpuFeatures(cpuinfo: string): string {
  const flags = /^(?:flags|Features)\s*:(.*)$/m.exec(cpuinfo)?.[1]?.trim().split(/\s+/) ?? [];
  return flags
    .filter((flag) => INSTRUCTION_SET.test(flag))
    .sort()
    .join(" ");
}

export function cpuClass(features: string): string {
  return `cpu-${createHash("sha256").update(features).digest("hex").slice(0, 16)}`;
}
