import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

/** Writes the licence of each package that one of these files belongs to. */
export function writeNotices(files, path) {
  const folders = new Set(
    files.flatMap((it) => /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(it) ?? []),
  );
  const notices = [...folders].sort().map((folder) => {
    const read = (name) => readFileSync(join(folder, name), "utf8");
    const { name, version, license } = JSON.parse(read("package.json"));
    const texts = readdirSync(folder).filter((it) => /^(licen[cs]e|notice)/i.test(it));
    return [`${name} ${version} (${license})`, ...texts.map(read)].join("\n\n");
  });
  writeFileSync(
    path,
    `Barista's bundles contain these packages.\n\n${notices.join("\n\n---\n\n")}\n`,
  );
}
