import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdir, mkdtemp, rm } from "node:fs/promises";
import { connect } from "node:net";
import { networkInterfaces } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { Sessions } from "../../src/client/sessions.js";
import { InstanceState, NodeAgent } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { Driver } from "./driver.js";
import { IS_REAL_HYPEMAN } from "./extent.js";
import { pullSeeded } from "./seed-images.js";

export const CLI = fileURLToPath(new URL("../../dist/cli/main.js", import.meta.url));

export interface NodeSettings {
  /** Further arguments of `barista serve`. */
  args?: string[];
  /** The default is runsc alone, so that no node finds a Docker engine that is not the test's. */
  runtimes?: string[];
  /** Opens a gateway on loopback, whose port stays the same across restarts. */
  gateway?: boolean;
  triesKvm?: boolean;
  hypervisor?: string;
  env?: Record<string, string>;
  /** Options for Node.js itself. */
  execArgv?: string[];
  /** The default is a new folder, which `close` removes. */
  dataDir?: string;
  /** A command that runs the node in another namespace. */
  enter?: string[];
  /** The default is this checkout's build. */
  cli?: string;
  /** The default is the Node.js that runs the tests. */
  program?: string;
}

let nodesMade = 0;
/** Those of the nodes that this file has made. */
export const dataDirs = new Set<string>();

/** A real `barista serve` process, with a gRPC client on its socket. */
export class TestNode extends Driver {
  process!: ChildProcess;
  /** What the node printed after LISTENING, the socket first. */
  addresses: string[] = [];
  /** What it printed after GATEWAY. */
  gateway = "";
  log = "";
  readonly socket: string;
  readonly dataDir: string;
  /** Test files share a network namespace, where a node that is restarting must find its range free. */
  subnet = `100.${64 + Number(process.env.VITEST_POOL_ID ?? 0)}.${nodesMade++}.0/24`;
  /** Below the range of outgoing connections, so that none can take it during a restart. */
  #gatewayPort = 20_000 + 300 * Number(process.env.VITEST_POOL_ID ?? 0) + nodesMade;
  #sessions?: Sessions;
  readonly #seeded = new Map<string, Promise<void>>();

  constructor(
    readonly dir: string,
    public settings: NodeSettings,
  ) {
    super();
    this.socket = join(dir, "node.sock");
    this.dataDir = settings.dataDir ?? join(dir, "data");
    dataDirs.add(this.dataDir);
  }

  get isUp() {
    return this.process.exitCode === null && this.process.signalCode === null;
  }

  async launch(settings = this.settings) {
    const { args = [], env, execArgv = [], cli = CLI } = settings;
    const serve = ["serve", "--data-dir", this.dataDir, "--listen", this.socket];
    serve.push(...(settings.runtimes ?? ["runsc"]).flatMap((name) => ["--runtime", name]));
    // A host's KVM, or its lack, must not change what a test sees.
    if (!settings.triesKvm) serve.push("--no-kvm");
    if (settings.gateway) serve.push("--gateway", `127.0.0.1:${this.#gatewayPort}`);
    if (settings.hypervisor) serve.push("--hypervisor", settings.hypervisor);
    // The default resolver is the machine's own, which tests must not talk to.
    const dns = args.includes("--dns") ? [] : ["--dns", "127.0.0.1"];
    if (!args.includes("--subnet")) serve.push("--subnet", this.subnet);
    const [program, ...rest] = [
      ...(settings.enter ?? []),
      this.settings.program ?? process.execPath,
      ...execArgv,
      cli,
    ];
    this.process = spawn(program, [...rest, ...serve, ...dns, ...args], {
      env: { ...process.env, DOCKER_HOST: `unix://${this.dir}/no-docker.sock`, ...env },
      stdio: ["ignore", "pipe", "pipe"],
    });
    this.process.stderr?.on("data", (data) => (this.log += data));
    this.#sessions?.abort();
    this.#sessions = new Sessions(() => connect(this.socket));
    this.api = createClient(
      NodeAgent,
      createGrpcTransport({ baseUrl: "http://node", sessionManager: this.#sessions }),
    );

    this.addresses = [];
    const closed = once(this.process, "close");
    let linesLeft = [...serve, ...args].filter((arg) => /^--(listen|gateway)$/.test(arg)).length;
    for await (const line of createInterface({ input: this.process.stdout as never })) {
      if (line.startsWith("GATEWAY ")) this.gateway = line.replace("GATEWAY ", "");
      else this.addresses.push(line.replace("LISTENING ", ""));
      if (--linesLeft === 0) return this;
    }
    await closed;
    throw new Error(`The node did not start:\n${this.log}`);
  }

  /** Gets an image the cheap way, for a test that is not about pulling. Only the first call acts. */
  async seed(image: string) {
    const { cli, dataDir, enter } = this.settings;
    // Such a node may have another format of images, or another file system.
    if (cli || dataDir || enter) return;
    const seeding =
      this.#seeded.get(image) ?? pullSeeded(image, this.dataDir, () => this.pull(image));
    this.#seeded.set(image, seeding);
    await seeding;
  }

  override async spec(image: string, rest = {}) {
    await this.seed(image);
    return super.spec(image, rest);
  }

  /** Ends the node's process, and leaves its sandboxes and its data. */
  async kill(signal: NodeJS.Signals = "SIGTERM") {
    if (!this.isUp) return;
    this.process.kill(signal);
    await once(this.process, "exit");
  }

  async restart(signal: NodeJS.Signals = "SIGTERM", settings = this.settings) {
    await this.kill(signal);
    await this.launch(settings);
  }

  async destroyAll() {
    const { instances } = await this.api.listInstances({});
    for (const { spec, state } of instances) {
      if (state !== InstanceState.DESTROYED) await this.destroy(spec?.instanceId ?? "");
    }
  }

  /** Destroys every instance, stops the node and removes its folder. */
  async close() {
    if (!this.isUp) await this.launch();
    await this.destroyAll();
    await this.kill();
    this.#sessions?.abort();
    await rm(this.dir, { recursive: true, force: true });
  }
}

/** A new folder for a node. Its `data` begins with links to the bundles of seed-bundles.ts. */
export async function makeNodeDir(hasData = true) {
  // /tmp may be held in memory, where a sync proves nothing.
  const dir = await mkdtemp("/var/tmp/barista-test-");
  const { SEED_BUNDLES } = process.env;
  if (SEED_BUNDLES && hasData) {
    await mkdir(join(dir, "data"));
    await run("cp", ["--archive", "--link", SEED_BUNDLES, join(dir, "data")]);
  }
  return dir;
}

export async function startNode(settings: NodeSettings = {}) {
  const isPrivate = Object.keys(networkInterfaces()).every((it) => /^(lo|lo:.*|test.*)$/.test(it));
  // A node with hypeman alone changes nothing of its host's network.
  if (!isPrivate && !(IS_REAL_HYPEMAN && String(settings.runtimes) === "hypeman")) {
    throw new Error('System tests need a private network namespace. Run them with "npm test".');
  }
  const dir = await makeNodeDir(!settings.dataDir);
  return new TestNode(dir, settings).launch().catch(async (error) => {
    await rm(dir, { recursive: true, force: true });
    throw error;
  });
}
