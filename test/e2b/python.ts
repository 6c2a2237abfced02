import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { CHECKOUT, outputOf } from "../examples/user.js";

/** The folder that scripts/python-cache has filled. */
export function pythonCache(): string {
  const recipes = readdirSync(join(CHECKOUT, "recipes")).sort();
  const lists = ["test/e2b", ...recipes.map((name) => `recipes/${name}`)]
    .map((folder) => join(CHECKOUT, folder, "requirements.txt"))
    .filter((path) => existsSync(path));
  const key = createHash("sha256").update(lists.map((it) => readFileSync(it)).join(""));
  const folder = `/var/cache/barista-test/python-${key.digest("hex").slice(0, 16)}`;
  if (existsSync(folder)) return folder;
  throw new Error(`There are no Python packages in ${folder}. Run "sudo scripts/python-cache".`);
}

/** Runs one of the programs in python/, which has E2B's packages, and gives what it prints. */
export function runPython(program: string, ...args: string[]): Promise<string> {
  const command = [join(pythonCache(), "venv/bin/python"), join("test/e2b/python", program)];
  return outputOf([...command, ...args], { no_proxy: "*", NO_PROXY: "*" });
}
