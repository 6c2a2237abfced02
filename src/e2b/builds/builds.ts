// E2B's SDKs start a build with one request, and follow it with others.
import { LRUCache } from "lru-cache";
import { invalid, notFound } from "../../core/errors.js";
import { newId } from "../../core/ids.js";

/** Of each project. */
const MAX_BUILDS = 64;
const BUILD_TIMEOUT_MS = 3_600_000;
const MAX_LOG_BYTES = 2 << 20;
const MAX_UPLOADS = 10_000;

export interface BuildPlan {
  project: string;
  name: string;
  tags: string[];
  resources: { vcpu?: number; memMib?: bigint; diskMib?: bigint };
}

export class Build {
  readonly id = newId().toLowerCase();
  status: "waiting" | "building" | "ready" | "error" = "waiting";
  /** `base`, a step's number, or `finalize`. */
  step = "base";
  failure = "";
  readonly log: { timestamp: Date; level: string; message: string; step: string }[] = [];
  #logBytes = 0;

  constructor(
    readonly plan: BuildPlan,
    /** Aborts when the node stops, or the build has taken too long. */
    readonly signal: AbortSignal,
  ) {}

  note(text: string, level = "info"): void {
    for (const message of text.trimEnd().split("\n")) {
      if (this.#logBytes > MAX_LOG_BYTES && level === "info") return;
      // An entry takes room even if its line is empty.
      this.#logBytes += message.length + 64;
      this.log.push({ timestamp: new Date(), level, message, step: this.step });
    }
    if (this.#logBytes > MAX_LOG_BYTES && level === "info")
      this.note("The rest of the output is not kept.", "warn");
  }
}

export class Builds {
  readonly #builds = new Map<string, LRUCache<string, Build>>();
  /** The digest of each archive that was sent, by its project and the SDK's hash of its files. */
  readonly uploads = new LRUCache<string, string>({ max: MAX_UPLOADS });

  constructor(private readonly signal: AbortSignal) {}

  add(plan: BuildPlan): Build {
    const late = new AbortController();
    setTimeout(
      () => late.abort(invalid("The build has taken over an hour.")),
      BUILD_TIMEOUT_MS,
    ).unref();
    const build = new Build(plan, AbortSignal.any([this.signal, late.signal]));
    const own = this.#builds.get(plan.project) ?? new LRUCache({ max: MAX_BUILDS });
    this.#builds.set(plan.project, own.set(build.id, build));
    return build;
  }

  get(project: string, id: string): Build {
    const build = this.#builds.get(project)?.get(id);
    if (build) return build;
    throw notFound(
      `There is no build "${id}". The node may have restarted. Build again, and it goes on from its cache.`,
    );
  }
}
