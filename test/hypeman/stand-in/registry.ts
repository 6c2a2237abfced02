// hypeman's built-in registry, as far as a push needs it.
//
// Name: a push to HOST:PORT/REPO:TAG makes the image REPO:TAG, which hypeman completes as Docker
// does, so `barista/app:v1` becomes `docker.io/barista/app:v1`. It is `REPO@DIGEST` too. An OCI
// manifest keeps its digest, whereas one in Docker's format is converted and gets another. The push
// ends before the conversion begins: the digest may be a 404 at first, and the tag is one until the
// image is ready. Servers of January 2026 kept HOST:PORT in the name.
//
// Authentication: the API's own token, as a bearer token, on every request. Servers before April
// 2026 may take only the tokens of their own builders here, and answer 401.
import { createHash, type Hash } from "node:crypto";
import { mkdir, rename, stat, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { isDigest } from "../../../src/core/image-source.js";
import { unlessMissing } from "../../../src/host/files.js";
import { newId } from "./fields.js";
import type { Images } from "./images.js";
import { digestOf, OCI_MANIFEST } from "./pull.js";
import { badRequest, type Call, notFound, type Reply, type Routes, reply } from "./route.js";

interface Upload {
  path: string;
  hash: Hash;
  sizeBytes: number;
}

/** Keeps what is pushed in OCI layouts. */
export class Registry {
  readonly #uploads = new Map<string, Upload>();

  constructor(
    private readonly dir: string,
    private readonly images: Images,
  ) {}

  readonly routes: Routes = {
    "GET /v2/": () => reply({}),
    "HEAD /v2/**/blobs/*": async (_, __, digest) => {
      const blob = await unlessMissing(stat(this.#blob(digest)));
      if (!blob) throw notFound("blob");
      return {
        status: 200,
        headers: { "content-length": blob.size, "docker-content-digest": digest },
      };
    },
    "POST /v2/**/blobs/uploads/": async (_, repository) => {
      const id = newId();
      const path = join(this.dir, id);
      await mkdir(join(this.dir, "blobs/sha256"), { recursive: true });
      await writeFile(path, "");
      this.#uploads.set(id, { path, hash: createHash("sha256"), sizeBytes: 0 });
      return { status: 202, headers: { location: `/v2/${repository}/blobs/uploads/${id}` } };
    },
    "PATCH /v2/**/blobs/uploads/*": async ({ request }, repository, id) => {
      const { sizeBytes } = await this.#receive(id, request);
      const location = `/v2/${repository}/blobs/uploads/${id}`;
      return { status: 202, headers: { location, range: `0-${sizeBytes - 1}` } };
    },
    "PUT /v2/**/blobs/uploads/*": async ({ request, query }, _, id) => {
      const { path, hash } = await this.#receive(id, request);
      const digest = `sha256:${hash.digest("hex")}`;
      this.#uploads.delete(id);
      if (digest !== query.get("digest")) throw badRequest(`the blob's digest is ${digest}`);
      await rename(path, this.#blob(digest));
      return { status: 201, headers: { "docker-content-digest": digest } };
    },
    "DELETE /v2/**/blobs/uploads/*": () => ({ status: 204 }),
    "PUT /v2/**/manifests/*": (call, repository, reference) =>
      this.#putManifest(call, repository, reference),
  };

  #blob(digest: string): string {
    if (!isDigest(digest)) throw badRequest(`${digest} is not a digest`);
    return join(this.dir, "blobs", digest.replace(":", "/"));
  }

  async #receive(id: string, body: Readable): Promise<Upload> {
    const upload = this.#uploads.get(id);
    if (!upload) throw notFound("upload");
    async function* counted(into: Upload) {
      for await (const chunk of body) {
        into.hash.update(chunk);
        into.sizeBytes += chunk.length;
        yield chunk;
      }
    }
    await writeFile(upload.path, counted(upload), { flag: "a" });
    return upload;
  }

  async #putManifest({ request }: Call, repository: string, reference: string): Promise<Reply> {
    const pushed = await buffer(request);
    if (isDigest(reference) && reference !== digestOf(pushed)) throw badRequest("wrong digest");
    const manifest = request.headers["content-type"] === OCI_MANIFEST ? pushed : toOci(pushed);
    const digest = digestOf(manifest);
    const name = isDigest(reference) ? `${repository}@${digest}` : `${repository}:${reference}`;
    const layout = await this.#addToLayout(manifest, digest);
    this.images.add(name, digest, {}, async () => ({ layout, digest }));
    return { status: 201, headers: { "docker-content-digest": digestOf(pushed) } };
  }

  /** Each manifest gets a layout of its own, which shares the blobs. */
  async #addToLayout(manifest: Buffer, digest: string): Promise<string> {
    const layout = join(this.dir, newId());
    const annotations = { "org.opencontainers.image.ref.name": "image" };
    const manifests = [{ mediaType: OCI_MANIFEST, digest, size: manifest.length, annotations }];
    await writeFile(this.#blob(digest), manifest);
    await mkdir(layout);
    await symlink("../blobs", join(layout, "blobs"));
    await writeFile(join(layout, "index.json"), JSON.stringify({ schemaVersion: 2, manifests }));
    return `oci:${layout}:image`;
  }
}

function toOci(manifest: Buffer): Buffer {
  return Buffer.from(
    manifest
      .toString()
      .replaceAll("docker.distribution.manifest.v2+json", "oci.image.manifest.v1+json")
      .replaceAll("docker.container.image.v1+json", "oci.image.config.v1+json")
      .replaceAll("docker.image.rootfs.diff.tar.gzip", "oci.image.layer.v1.tar+gzip"),
  );
}
