import { isAbsolute, posix, relative, sep } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { invalid } from "../core/errors.js";
import type { InstanceHandle } from "../sdk/index.js";
import { type Fields, fieldsOf, type Message } from "./messages.js";
import { warn } from "./warn.js";

/** Replaces paths that exist only on the editor's machine with paths in the instance. */
export class Workspace {
  /** The instance's folder for each that the editor has named, the latest last. */
  readonly #folders = new Map<string, string>();

  constructor(
    private readonly instance: InstanceHandle,
    private readonly agentId: string,
    /** The folder of every session, if the user has chosen one. */
    private readonly workdir: string | undefined,
  ) {}

  /** Gives the same object if there is nothing to change. The instance must be running. */
  async forAgent(message: Message): Promise<Message> {
    if (!String(message.method).startsWith("session/")) return message;
    const params = fieldsOf(message.params);
    const { cwd, additionalDirectories: folders, mcpServers, prompt } = params;
    const changes: Fields = {};
    if (typeof cwd === "string") changes.cwd = await this.#folderFor(cwd);
    if (Array.isArray(folders)) {
      changes.additionalDirectories = await this.#present(folders, (it) => it, "folder");
    }
    if (Array.isArray(mcpServers)) {
      changes.mcpServers = await this.#present(mcpServers, programOf, "MCP server");
    }
    if (Array.isArray(prompt)) {
      const blocks = prompt.map((block) => this.#withInstanceUri(block));
      if (blocks.some((block, n) => block !== prompt[n])) changes.prompt = blocks;
    }
    if (Object.keys(changes).length === 0) return message;
    return { ...message, params: { ...params, ...changes } };
  }

  /** An editor knows the sessions of its project by their folder, so a list of them gets that back. */
  forEditor(message: Message): Message {
    const result = fieldsOf(message.result);
    if (!Array.isArray(result.sessions)) return message;
    const sessions = result.sessions.map((session) => {
      const [cwd] = [...this.#folders].findLast(([, it]) => it === fieldsOf(session).cwd) ?? [];
      return cwd ? { ...session, cwd } : session;
    });
    return { ...message, result: { ...result, sessions } };
  }

  async #folderFor(cwd: string): Promise<string> {
    const isKept = !this.workdir && cwd.startsWith("/") && (await this.#stat(cwd)).isDir;
    const folder = isKept ? cwd : await this.#agentFolder();
    this.#folders.delete(cwd);
    this.#folders.set(cwd, folder);
    return folder;
  }

  async #agentFolder(): Promise<string> {
    if (this.workdir?.startsWith("/")) return this.workdir;
    const agent = (await this.instance.processes()).find((it) => it.processId === this.agentId);
    const link = await this.instance.files.describe(`/proc/${agent?.pid}/cwd`).catch(() => {});
    if (link?.symlinkTarget) return link.symlinkTarget;
    throw invalid(`The agent's folder cannot be determined. Give it with "barista acp -w /DIR".`);
  }

  /** Leaves out the items whose absolute path leads to nothing in the instance. */
  async #present(items: unknown[], pathOf: (item: unknown) => unknown, what: string) {
    const kept: unknown[] = [];
    for (const item of items) {
      const path = pathOf(item);
      const isAbsent =
        typeof path === "string" && isAbsolute(path) && !(await this.#stat(path)).exists;
      if (isAbsent) warn(`the ${what} ${path} is not in the instance, so it is left out.`);
      else kept.push(item);
    }
    return kept;
  }

  #stat(path: string) {
    return this.instance.files.stat(path);
  }

  /** For a prompt's links to files, and for the files that it holds. */
  #withInstanceUri(block: unknown): unknown {
    const fields = fieldsOf(block);
    if (fields.type === "resource") {
      const resource = this.#withInstanceUri(fields.resource);
      return resource === fields.resource ? block : { ...fields, resource };
    }
    const uri = typeof fields.uri === "string" && this.#instanceUri(fields.uri);
    return uri ? { ...fields, uri } : block;
  }

  #instanceUri(uri: string): string | undefined {
    const path = localPathOf(uri);
    if (!path) return undefined;
    const innermostFirst = [...this.#folders].sort(([a], [b]) => b.length - a.length);
    for (const [cwd, folder] of innermostFirst) {
      const names = relative(cwd, path).split(sep);
      if (names[0] === "..") continue;
      if (cwd === folder) return undefined;
      const { search, hash } = new URL(uri);
      return pathToFileURL(posix.join(folder, ...names), { windows: false }).href + search + hash;
    }
    return undefined;
  }
}

function programOf(mcpServer: unknown): unknown {
  return fieldsOf(mcpServer).command;
}

function localPathOf(uri: string): string | undefined {
  try {
    return fileURLToPath(uri);
  } catch {
    return undefined;
  }
}
