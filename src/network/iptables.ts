import { setTimeout } from "node:timers/promises";
import { messageOf } from "../core/errors.js";
import { readIfPresent } from "../host/files.js";
import { findProgram, run } from "../host/programs.js";
import { changesFor } from "./iptables-rules.js";
import { linksNamed } from "./links.js";

const CHECK_GAP_MS = 2000;

/**
 * Docker, ufw and some clouds' images make iptables turn packets away by default, with a policy or a
 * last rule, and an accept in the node's own table cannot undo that. So the node adds rules to theirs.
 * These come just before the default: they overrule it, and no other rule of Docker's or of the operator's.
 */
export class IptablesExceptions {
  readonly #ending = new AbortController();
  #watching?: Promise<void>;
  #lastFailure = "";

  constructor(
    private readonly linkPrefix: string,
    private readonly warn: (error: string) => void,
  ) {}

  /** Adds the rules now, and again whenever they are needed while a sandbox runs. */
  async start(): Promise<void> {
    await this.#update(true);
    this.#watching = this.#watch();
  }

  /** Leaves the rules in place, for sandboxes that run on. */
  async stop(): Promise<void> {
    this.#ending.abort();
    await this.#watching;
  }

  async remove(): Promise<void> {
    await this.stop();
    await this.#update(false);
  }

  async #watch(): Promise<void> {
    const options = { signal: this.#ending.signal, ref: false };
    while (await setTimeout(CHECK_GAP_MS, true, options).catch(() => false)) {
      if ((await linksNamed(this.linkPrefix)).length > 0) await this.#update(true);
    }
  }

  /** A failure only leaves instances with less than they were allowed, so it is no reason to stop. */
  async #update(areWanted: boolean): Promise<void> {
    const results = await Promise.allSettled(
      ["iptables-nft", "iptables-legacy"].map((program) => this.#updateWith(program, areWanted)),
    );
    const failure = results.flatMap((it) => ("reason" in it ? messageOf(it.reason) : [])).join(" ");
    if (failure && failure !== this.#lastFailure) this.warn(failure);
    this.#lastFailure = failure;
  }

  async #updateWith(program: string, areWanted: boolean): Promise<void> {
    if (!findProgram(program)) return;
    // Listing the legacy table would make it, and other programs would take that as its being in use.
    const legacyTables = () => readIfPresent("/proc/net/ip_tables_names");
    if (program.endsWith("legacy") && !(await legacyTables())?.includes("filter")) return;

    const listing = (await run(program, ["--wait", "--list-rules"])).split("\n");
    const changes = changesFor(listing, this.linkPrefix, areWanted);
    if (changes.length === 0) return;
    const input = ["*filter", ...changes, "COMMIT", ""].join("\n");
    await run(`${program}-restore`, ["--wait", "--noflush"], { input });
  }
}
