// Images written entry by entry, also with entries that no build tool would write.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { ARCH } from "../../src/host/machine.js";
import { scratchDir } from "./fixtures.js";

const OCI = "application/vnd.oci.image";
const TYPES = { file: "0", hardLink: "1", symlink: "2", block: "4", folder: "5", pipe: "6" };
export const OUR_ARCHITECTURE = ARCH === "x86_64" ? "amd64" : "arm64";

export interface Entry {
  path: string;
  type?: keyof typeof TYPES;
  content?: string | Buffer;
  target?: string;
  mode?: number;
  device?: number[];
}

export const file = (path: string, content: string | Buffer = "", mode = 0o644): Entry => ({
  path,
  content,
  mode,
});
export const program = (path: string, from: string, mode = 0o755) =>
  file(path, readFileSync(from), mode);
export const folder = (path: string, mode = 0o755): Entry => ({ path, type: "folder", mode });
export const symlink = (path: string, target: string): Entry => ({ path, type: "symlink", target });
export const hardLink = (path: string, target: string): Entry => ({
  path,
  type: "hardLink",
  target,
});

export const shell = () => [
  folder("bin"),
  program("bin/busybox", "/bin/busybox"),
  symlink("bin/sh", "busybox"),
];

export interface Recipe {
  layers: Entry[][];
  /** The `config` of the OCI image configuration. */
  config?: object;
  architecture?: string;
}

/** Writes an OCI layout. Several recipes make an index. Layers take gzip and zstd in turn. */
export function layeredImage(...recipes: Recipe[]): string {
  const layout = scratchDir();
  mkdirSync(join(layout, "blobs/sha256"), { recursive: true });
  const put = (type: string, bytes: Buffer) => {
    writeFileSync(join(layout, "blobs", digestOf(bytes).replace(":", "/")), bytes);
    return { mediaType: `${OCI}.${type}`, digest: digestOf(bytes), size: bytes.length };
  };
  const putJson = (type: string, value: object) =>
    put(`${type}.v1+json`, Buffer.from(JSON.stringify(value)));
  const putList = (type: string, rest: object) =>
    putJson(type, { schemaVersion: 2, mediaType: `${OCI}.${type}.v1+json`, ...rest });

  const manifests = recipes.map(({ layers, config, architecture = OUR_ARCHITECTURE }) => {
    const platform = { os: "linux", architecture };
    const tars = layers.map(tar);
    const rootfs = { type: "layers", diff_ids: tars.map(digestOf) };
    const manifest = putList("manifest", {
      config: putJson("config", { ...platform, config, rootfs }),
      layers: tars.map((input, at) =>
        at % 2
          ? put("layer.v1.tar+zstd", execFileSync("zstd", ["-1"], { input, maxBuffer: 1 << 26 }))
          : put("layer.v1.tar+gzip", gzipSync(input, { level: 1 })),
      ),
    });
    return { ...manifest, platform };
  });
  const top = manifests.length > 1 ? putList("index", { manifests }) : manifests[0];
  const annotations = { "org.opencontainers.image.ref.name": "v1" };
  const index = { schemaVersion: 2, manifests: [{ ...top, annotations }] };
  writeFileSync(join(layout, "index.json"), JSON.stringify(index));
  writeFileSync(join(layout, "oci-layout"), '{"imageLayoutVersion":"1.0.0"}');
  return `oci:${layout}:v1`;
}

const digestOf = (bytes: Buffer) => `sha256:${createHash("sha256").update(bytes).digest("hex")}`;

function tar(entries: Entry[]): Buffer {
  const blocks = entries.flatMap((entry) => {
    const { path, type = "file", target = "", mode = 0o777, device = [0, 0] } = entry;
    if (Math.max(path.length, target.length) > 100) throw new Error(`${path} is too long for tar.`);
    const content = Buffer.from(entry.content ?? "");
    const header = Buffer.alloc(512);
    const numbers = { 100: mode, 108: 0, 116: 0, 329: device[0], 337: device[1] };
    for (const [at, value] of Object.entries(numbers)) header.write(octal(value, 7), Number(at));
    header.write(path, 0);
    header.write(octal(content.length, 11), 124);
    header.write(octal(1, 11), 136);
    header.write(`        ${TYPES[type]}${target}`, 148);
    header.write("ustar\x0000", 257);
    const checksum = header.reduce((sum, byte) => sum + byte, 0);
    header.write(`${octal(checksum, 6)}\0`, 148);
    return [header, content, Buffer.alloc(-content.length & 511)];
  });
  return Buffer.concat([...blocks, Buffer.alloc(1024)]);
}

const octal = (value: number, width: number) => value.toString(8).padStart(width, "0");
