import { folderWith } from "../test/builds/context.js";
import type { Rig } from "./rig.js";
import { BASELINE, OURS } from "./samples.js";

const SOURCE_FILES = 500;
/** The first RUN stands for an install of 2,000 small files, and the second for a check of the source. */
const DOCKERFILE = `FROM base
WORKDIR /app
COPY package.json .
RUN node -e 'fs.mkdirSync("deps"); for (let n = 0; n < 2000; n++) fs.writeFileSync("deps/" + n, "x".repeat(4000))'
COPY . .
RUN node -e 'for (const name of fs.readdirSync("src")) require("./src/" + name)'`;

/** A build in which nothing has changed, beside the first. The node has the base image for both. */
export async function measureRebuild({ node, barista, image, samples, rounds }: Rig) {
  const row = samples.aim("An unchanged rebuild, and the first build", { times: 0.1 });
  const sources = Array.from({ length: SOURCE_FILES }, (_, n) => [
    `src/${n}.js`,
    `exports.n = ${n};`,
  ]);
  const files = { Dockerfile: DOCKERFILE, "package.json": "{}", ...Object.fromEntries(sources) };
  const folder = await folderWith(node.dir, files);
  await barista.pull(image, { name: "base" });
  for (let round = 0; round < rounds; round++) {
    for (const side of [BASELINE, OURS])
      await samples.time(row, side, () => barista.build(folder, { name: "made" }));
    await barista.removeImage("made");
    await barista.removeBuildCache();
  }
  return undefined;
}
