// Generated code holds each .proto file's descriptor as base64, and parses it at every start. That
// takes as long as Node.js's own start, so this esbuild plugin puts the parsed form in its place.
import { readFile } from "node:fs/promises";
import { relative, resolve } from "node:path";
import { fileURLToPath } from "node:url";

const CALL = /\bfileDesc\("[^"]+"/;
/** The library's index imports its own generated files, which could not import the index in turn. */
const REGISTRY = fileURLToPath(new URL("registry.js", import.meta.resolve("@bufbuild/protobuf")));

const PRELUDE = `
import { createFileRegistry } from ${JSON.stringify(REGISTRY)};
function parsedFileDesc(proto, imports = []) {
  const find = (name) => imports.find((file) => file.proto.name === name);
  return createFileRegistry(proto, find).getFile(proto.name);
}
`;

/** It reads the descriptors from dist/gen, so the package must be compiled first. */
export const parsedDescriptors = {
  name: "parsed-descriptors",
  setup(build) {
    build.onLoad({ filter: /_pb\.[jt]s$/ }, async ({ path }) => {
      const source = await readFile(path, "utf8");
      if (!CALL.test(source)) return undefined;
      const exported = Object.values(await import(compiled(path)));
      const defaults = new Map();
      const proto = literalOf(exported.find(({ kind }) => kind === "file").proto, defaults);
      const constants = [...defaults].map(
        ([values, name]) => `const ${name} = ${literalOf({ ...values })};`,
      );
      const body = source.replace(CALL, () => `parsedFileDesc(${proto}`);
      return { contents: [PRELUDE, ...constants, body].join("\n"), loader: "ts" };
    });
  },
};

function compiled(path) {
  if (path.endsWith(".js")) return path;
  return resolve("dist", relative("src", path)).replace(/ts$/, "js");
}

/** A message inherits the values of its unset fields. `defaults` collects and names those objects. */
function literalOf(value, defaults) {
  if (typeof value === "bigint") return `${value}n`;
  if (typeof value !== "object") return JSON.stringify(value);
  if (value instanceof Uint8Array) return `new Uint8Array([${value}])`;
  if (Array.isArray(value)) return `[${value.map((item) => literalOf(item, defaults))}]`;
  const fields = Object.entries(value).map(([key, item]) => `${key}:${literalOf(item, defaults)}`);
  const inherited = Object.getPrototypeOf(value);
  if (inherited !== Object.prototype) {
    if (!defaults.has(inherited)) defaults.set(inherited, `defaults${defaults.size}`);
    fields.unshift(`__proto__:${defaults.get(inherited)}`);
  }
  return `{${fields}}`;
}
