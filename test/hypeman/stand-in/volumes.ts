import { spawn } from "node:child_process";
import { once } from "node:events";
import { lstat, mkdir, readdir, readlink } from "node:fs/promises";
import { join, normalize } from "node:path";
import type { Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import type { Volume, VolumeAttachment } from "@onkernel/hypeman/resources/volumes";
import { z } from "zod";
import { remove } from "../../../src/host/files.js";
import type { CreateRequest } from "./create-request.js";
import { filtered, lookUp, newId, now, parse, tagsIn, tagsSchema } from "./fields.js";
import {
  ApiError,
  badRequest,
  type Call,
  internalError,
  NO_CONTENT,
  type Routes,
  reply,
} from "./route.js";
import type { Switches } from "./switches.js";

const uploadSchema = z.object({
  name: z.string().min(1),
  size_gb: z.coerce.number().int().positive(),
  id: z.string().min(1).default(newId),
  tags: tagsSchema,
});

export type OnVolume = (dir: string) => void | Promise<void>;

export class Volumes {
  readonly #volumes = new Map<string, Volume & { attachments: VolumeAttachment[] }>();
  /** The uploads under way, by id. */
  readonly #uploads = new Map<string, { hasCollided: boolean }>();

  constructor(
    private readonly dir: string,
    private readonly switches: Switches,
    private readonly onVolume?: OnVolume,
  ) {}

  readonly routes: Routes = {
    "POST /volumes/from-archive": async (call) => reply(await this.#upload(call), 201),
    "GET /volumes": ({ query }) => reply(filtered([...this.#volumes.values()], query)),
    "GET /volumes/*": (_, key) => reply(this.#find(key)),
    "DELETE /volumes/*": async (_, key) => {
      const { id, attachments } = this.#find(key);
      if (attachments.length > 0) throw new ApiError(409, "conflict", "the volume is in use");
      await remove(this.dirOf(id));
      this.#volumes.delete(id);
      return NO_CONTENT;
    },
  };

  dirOf(id: string): string {
    return join(this.dir, `volume-${encodeURIComponent(id)}`);
  }

  /** A volume has one writer or any number of readers, from their create until their delete. */
  attach(instanceId: string, mounts: CreateRequest["volumes"]): void {
    for (const { volume_id, mount_path, readonly } of mounts) {
      const attachments = this.#volumes.get(volume_id)?.attachments;
      if (!attachments || attachments.some((other) => !(readonly && other.readonly))) {
        this.detach(instanceId);
        throw internalError(`volume ${volume_id} is missing or taken`);
      }
      attachments.push({ instance_id: instanceId, mount_path, readonly });
    }
  }

  detach(instanceId: string): void {
    for (const volume of this.#volumes.values()) {
      volume.attachments = volume.attachments.filter((one) => one.instance_id !== instanceId);
    }
  }

  #find(key: string) {
    return lookUp("volume", [...this.#volumes.values()], key);
  }

  async #upload({ query, request }: Call): Promise<Volume> {
    const fields = parse(uploadSchema, { ...Object.fromEntries(query), tags: tagsIn(query) });
    const { id } = fields;
    const rival = this.#uploads.get(id);
    // Two uploads with one id spoil each other.
    if (rival) rival.hasCollided = true;
    if (rival || this.#volumes.has(id)) {
      throw new ApiError(409, "already_exists", `volume ${id} exists`);
    }
    const upload = { hasCollided: false };
    const dir = this.dirOf(id);
    this.#uploads.set(id, upload);
    try {
      await Promise.all([unpack(request, dir), setTimeout(this.switches.settleMs)]);
      await checkContent(dir, fields.size_gb * 2 ** 30);
      await this.onVolume?.(dir);
      if (upload.hasCollided) throw internalError("failed to create volume");
      const volume = { ...fields, created_at: now(), attachments: [] };
      this.#volumes.set(id, volume);
      return volume;
    } catch (error) {
      await remove(dir);
      throw error;
    } finally {
      this.#uploads.delete(id);
    }
  }
}

/** As in hypeman, every file becomes root's, and the umask applies. */
async function unpack(archive: Readable, dir: string): Promise<void> {
  await mkdir(dir, { recursive: true });
  const tar = spawn("tar", ["-xz", "--no-same-owner", "--no-same-permissions", "-C", dir]);
  // An upload that is cut short must end tar's input too.
  if (archive.destroyed) tar.stdin.end();
  archive.on("close", () => tar.stdin.end()).pipe(tar.stdin.on("error", () => {}));
  const [[code], complaint] = await Promise.all([once(tar, "exit"), text(tar.stderr)]);
  if (code !== 0) throw badRequest(complaint, "invalid_archive");
}

async function checkContent(dir: string, limitBytes: number): Promise<void> {
  let bytes = 0;
  for (const entry of await readdir(dir, { recursive: true, withFileTypes: true })) {
    const path = join(entry.parentPath, entry.name);
    bytes += (await lstat(path)).size;
    // hypeman refuses a link that starts upwards, even if it ends inside the volume.
    if (entry.isSymbolicLink() && /^(\/|\.\.(\/|$))/.test(normalize(await readlink(path)))) {
      throw badRequest(`the link ${entry.name} leaves its folder`, "invalid_archive");
    }
  }
  if (bytes > limitBytes) throw badRequest("the content exceeds size_gb", "archive_too_large");
}
