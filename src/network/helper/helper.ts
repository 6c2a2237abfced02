import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { SEARCH_PATH } from "../../host/programs.js";
import type { HelperSettings } from "./settings.js";

/** The build puts it beside the chunk that holds this module. */
const MAIN = fileURLToPath(new URL("./network-helper.js", import.meta.url));
const RESTART_GAP_MS = 1000;

/** Runs the network helper (main.ts), and starts it again if it ends. */
export class Helper {
  #process?: ChildProcess;
  #restart?: NodeJS.Timeout;

  constructor(
    private readonly settings: HelperSettings,
    private readonly warn: (message: string) => void,
  ) {}

  /** Starts a helper in place of any that an earlier node left, and waits until it is at work. */
  async start(): Promise<void> {
    const helper = spawn(process.execPath, [MAIN, JSON.stringify(this.settings)], {
      cwd: "/",
      env: { PATH: SEARCH_PATH },
      stdio: ["pipe", "pipe", "ignore"],
      detached: true,
    });
    this.#process = helper;
    helper.on("error", () => {});
    helper.once("close", (code, signal) => {
      if (this.#process !== helper) return;
      this.warn(`The network helper ended with ${signal ?? code}, and is started again.`);
      this.#startLater();
    });
    for await (const shortfall of createInterface({ input: helper.stdout })) {
      if (shortfall) this.warn(shortfall);
      break;
    }
  }

  /** Leaves the helper to the sandboxes that run on. */
  leave(): void {
    const helper = this.#detach();
    helper?.stdin?.destroy();
    helper?.stdout?.destroy();
    helper?.unref();
  }

  async end(): Promise<void> {
    const helper = this.#detach();
    if (helper?.kill("SIGKILL")) await once(helper, "exit");
  }

  /** A host that is short of memory or descriptors may refuse the start itself. */
  #startLater(): void {
    clearTimeout(this.#restart);
    this.#restart = setTimeout(() => this.start().catch(() => this.#startLater()), RESTART_GAP_MS);
  }

  #detach(): ChildProcess | undefined {
    clearTimeout(this.#restart);
    const helper = this.#process;
    this.#process = undefined;
    return helper;
  }
}
