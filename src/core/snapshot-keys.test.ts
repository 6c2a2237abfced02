import { expect, test } from "vitest";
import { cpuFeatures, templateHash } from "./snapshot-keys.js";

const cpuinfo = (flags) => `processor\t: 0\nflags\t\t: ${flags}\nbugs\t\t: spectre_v1\n`;

test("a microcode update that adds mitigations keeps the class of a processor", () => {
  const updated = cpuinfo("avx2 ibrs md_clear sse2 smep flush_l1d arch_capabilities");
  expect(cpuFeatures(updated)).toBe(cpuFeatures(cpuinfo("sse2 avx2")));
});

test.each(["avx512f", "sha_ni", "amx_tile", "sve2"])("%s makes another class", (flag) => {
  expect(cpuFeatures(cpuinfo(`sse2 ${flag}`))).not.toBe(cpuFeatures(cpuinfo("sse2")));
});

test("templates that differ in any part have different hashes", () => {
  const resources = { vcpu: 1, memMib: 12n, diskMib: 3n };
  const base = { imageDigest: "a", bundleRef: "bc", arch: "x86_64", resources };
  const variants = [
    base,
    { ...base, imageDigest: "ab", bundleRef: "c" },
    { ...base, arch: "aarch64" },
    { ...base, resources: { ...resources, vcpu: 2 } },
    { ...base, resources: { ...resources, memMib: 1n, diskMib: 23n } },
  ];
  expect(new Set(variants.map(templateHash)).size).toBe(variants.length);
});
