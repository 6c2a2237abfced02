import { defineConfig } from "vitest/config";

/** These need no root. */
const UNPRIVILEGED = ["test/model/*.test.ts", "test/pages/*.test.ts"];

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
          name: "system",
          include: ["test/**/*.test.ts"],
          exclude: UNPRIVILEGED,
          globalSetup: "test/support/seed-bundles.ts",
          testTimeout: 300_000,
          hookTimeout: 300_000,
        },
      },
    ],
    // Much of a system test is waiting, so even two cores are worth three workers.
    maxWorkers: 3,
  },
});
