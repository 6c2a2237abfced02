import { resolve } from "node:path";
import { invalid } from "./errors.js";

export interface RegistrySource {
  kind: "registry";
  /** The full name without a digest, such as `docker.io/library/python:3.12`. */
  name: string;
  /** The name without its tag. */
  repository: string;
  /** The registry's host, with its port if it has one. */
  registry: string;
  digest?: string;
}

export interface LocalSource {
  kind: "local";
  /** The whole reference, as skopeo reads it. */
  name: string;
  /** The folder or archive. An image in Docker's daemon has none. */
  path?: string;
}

export type ImageSource = RegistrySource | LocalSource;

const MAX_LENGTH = 4096;
const MAX_REPOSITORY_LENGTH = 255;
const FILE_FORM = /^(oci|oci-archive|docker-archive):([^:]*)(:.*)?$/s;
const DAEMON_PREFIX = "docker-daemon:";
const HOST = /^[a-z0-9]([a-z0-9.-]*[a-z0-9])?(:\d{1,5})?$/;
const PATH_PART = /^[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*$/;
const TAG = /^\w[\w.-]{0,127}$/;

export function isDigest(text: string): boolean {
  return /^sha256:[0-9a-f]{64}$/.test(text);
}

/** Whether the text names an image on the node's own host. Any text may be asked about. */
export function isLocalForm(text: string): boolean {
  return FILE_FORM.test(text.trim()) || text.trim().startsWith(DAEMON_PREFIX);
}

/** Reads a registry reference as Docker does, or one of skopeo's local forms. */
export function parseImageSource(typed: string): ImageSource {
  const text = typed.trim();
  if (text.length > MAX_LENGTH) throw notAnImage(`${text.slice(0, 60)}...`, "it is too long");
  if (/\p{Cc}/u.test(text)) throw notAnImage(text, "it holds a control character");

  const path = FILE_FORM.exec(text)?.[2];
  if (path === "") throw notAnImage(text, "its path is missing");
  if (path) return { kind: "local", name: text, path };

  if (text.startsWith(DAEMON_PREFIX)) {
    const inDaemon = text.slice(DAEMON_PREFIX.length);
    if (isDigest(inDaemon)) return { kind: "local", name: text };
    // skopeo wants the tag that Docker lets a user leave out.
    const { name, repository, digest } = parseReference(inDaemon);
    return { kind: "local", name: DAEMON_PREFIX + (digest ? `${repository}@${digest}` : name) };
  }
  return parseReference(text.replace(/^docker:\/\//, ""));
}

/** The name that is stored for one that a user gives to an image. */
export function imageNameOf(typed: string): string {
  const source = parseImageSource(typed);
  if (source.kind === "registry" && !source.digest) return source.name;
  throw invalid(`"${typed}" cannot name an image. Use a name such as my-agent or my-agent:2.`);
}

/** Where an image that was made here is said to be from. Unlike its name, no pull asks a registry for it. */
export function madeImageRef(name: string, digest: string) {
  return { image: `${name}@${digest}`, digest };
}

/** Anchors a local form's path at the client's working folder, which is not the node's. */
export function withAbsolutePath(text: string, cwd: string): string {
  const [, transport, path, tag = ""] = FILE_FORM.exec(text.trim()) ?? [];
  if (!path) return text;
  const absolute = resolve(cwd, path);
  if (absolute.includes(":")) {
    throw invalid(
      `The path of an image cannot hold a colon, and ${absolute} does. Move the image.`,
    );
  }
  return `${transport}:${absolute}${tag}`;
}

/** The local form that names a tar at `path`, which was made of this one. */
export function asArchive(text: string, path: string): string {
  const [, transport = "docker", , tag = ""] = FILE_FORM.exec(text) ?? [];
  return `${transport.startsWith("oci") ? "oci" : "docker"}-archive:${path}${tag}`;
}

function parseReference(text: string): RegistrySource {
  if (isDigest(text)) throw notAnImage(text, "a digest goes after a name, as in NAME@DIGEST");
  if (text.includes("://")) throw notAnImage(text, "an image's name is not a URL");
  const [, named = "", tag, digest] = /^([^@]*?)(?::([^:/@]*))?(?:@(.*))?$/s.exec(text) ?? [];
  if (digest !== undefined && !isDigest(digest)) {
    throw notAnImage(text, 'a digest is "sha256:" and 64 lower-case hexadecimal digits');
  }
  if (tag !== undefined && !TAG.test(tag)) throw notAnImage(text, `"${tag}" is not a valid tag`);

  const { registry, parts } = splitRegistry(named);
  const repository = [registry, ...parts].join("/");
  if (/[A-Z]/.test(repository)) throw notAnImage(text, "its name must be in lower case");
  if (repository.length > MAX_REPOSITORY_LENGTH) throw notAnImage(text, "its name is too long");
  if (!HOST.test(registry) || !parts.every((part) => PATH_PART.test(part))) {
    throw notAnImage(text, "its name is not valid");
  }
  const name = digest && !tag ? repository : `${repository}:${tag ?? "latest"}`;
  return { kind: "registry", name, repository, registry, ...(digest && { digest }) };
}

/** The first part of a name is a registry only if it looks like a host. */
function splitRegistry(named: string): { registry: string; parts: string[] } {
  const [first = "", ...rest] = named.split("/");
  const host = first.toLowerCase();
  const hasHost = rest.length > 0 && (/[.:]/.test(host) || host === "localhost");
  const parts = hasHost ? rest : [first, ...rest];
  if (hasHost && host !== "docker.io" && host !== "index.docker.io") {
    return { registry: host, parts };
  }
  return { registry: "docker.io", parts: parts.length === 1 ? ["library", ...parts] : parts };
}

function notAnImage(text: string, why: string): Error {
  return invalid(
    `${JSON.stringify(text)} is not an image: ${why}. Give a name such as python:3.12, or one of ` +
      "oci:DIR:TAG, oci-archive:FILE, docker-archive:FILE and docker-daemon:NAME.",
  );
}
