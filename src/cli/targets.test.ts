import { expect, test } from "vitest";
import { findTargets } from "./targets.js";

test("an instance that is named in several ways is one target", async () => {
  const connect = async (given: string) => ({ id: given === "other" ? "B" : "A" });
  const context = { client: async () => ({ connect }) };
  const targets = await findTargets(context, ["box", "other", "A", "box"], {});
  expect(targets.map(({ name }) => name)).toEqual(["box", "other"]);
});
