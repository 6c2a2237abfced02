import { defineConfig } from "vitest/config";
import { LongestFirst } from "./test/support/longest-first.js";

/** These need no root. */
const UNPRIVILEGED = ["test/model/*.test.ts", "test/pages/*.test.ts", "test/disks/*.test.ts"];
const EMULATED = ["test/microvm/*.test.ts", "test/acceptance/*-microvm.test.ts"];

const SYSTEM = {
  globalSetup: "test/support/seed-bundles.ts",
  runner: "test/support/runner.ts",
  testTimeout: 300_000,
  hookTimeout: 300_000,
};

export default defineConfig({
  test: {
    projects: [
      {
        test: {
          name: "quick",
          include: ["src/**/*.test.ts", ...UNPRIVILEGED],
          testTimeout: 60_000,
        },
      },
      {
        test: {
          ...SYSTEM,
          name: "system",
          include: ["test/**/*.test.ts"],
          exclude: [...UNPRIVILEGED, ...EMULATED],
        },
      },
      {
        // An emulated guest that has to wait for a processor uses up to three times as much of it,
        // so these run apart from the rest.
        test: {
          ...SYSTEM,
          name: "emulated",
          include: EMULATED,
          maxWorkers: 2,
          sequence: { groupOrder: 1 },
        },
      },
    ],
    // Much of a system test is waiting, so even two cores are worth four workers.
    maxWorkers: 4,
    sequence: { sequencer: LongestFirst },
  },
});
