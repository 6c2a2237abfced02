import { defineConfig } from "vitest/config";

/** It simulates the host, so it needs no root. */
const MODEL = "test/model/*.test.ts";

export default defineConfig({
  test: {
    projects: [
      { test: { name: "quick", include: ["src/**/*.test.ts", MODEL], testTimeout: 60_000 } },
      {
        test: {
          name: "system",
          include: ["test/**/*.test.ts"],
          exclude: [MODEL],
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
