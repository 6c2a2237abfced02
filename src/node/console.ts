// The web console's listener. It has a port of its own, so that no guest's page shares its origin.
import { createServer } from "node:http";
import type { Socket } from "node:net";
import { consoleHandler } from "../console/server.js";
import { Sessions } from "../console/sessions.js";
import { formatAddress, isLoopback, parseAddress, usesTls } from "../core/address.js";
import { BaristaError, invalid } from "../core/errors.js";
import type { Shutdown } from "../core/shutdown.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Keys } from "../projects/keys.js";
import type { Api } from "./api.js";
import type { DataDir } from "./data-dir.js";
import { type Listener, listen } from "./listen.js";
import { type TlsOptions, transportFor } from "./tls.js";

export interface ConsoleOptions extends TlsOptions {
  /** HOST:PORT. The default is a free port on loopback, from when a link is asked for until the node stops. */
  console?: string;
  consoleUrl?: string;
}

interface Opened extends Listener {
  origin: string;
  sessions: Sessions;
}

export class WebConsole {
  #opened: Promise<Opened> | undefined;
  #api: Api | undefined;

  constructor(
    private readonly parts: { keys: Keys; dataDir: DataDir; shutdown: Shutdown },
    private readonly options: ConsoleOptions,
  ) {}

  /** Gives its URL, if it is open from the start. */
  async start(api: Api): Promise<string | undefined> {
    this.#api = api;
    const { console: address, consoleUrl } = this.options;
    if (consoleUrl && !address)
      throw invalid("--console-url needs --console, such as 127.0.0.1:7080.");
    return address && (await this.#once(() => this.#open(address))).origin;
  }

  async linkFor(caller: Caller): Promise<string> {
    if (!this.#opened && !caller.isAdmin) {
      const message =
        'The console is not open. Ask the administrator to run "barista console", or to start the node with --console.';
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    }
    // Any user of the host could take a fixed port first, and leave a page of their own at the console's origin.
    const { origin, sessions } = await this.#once(() => this.#open("127.0.0.1:0"));
    // A browser sends no fragment, so the code is in no proxy's log.
    return `${origin}/#link=${sessions.linkCodeFor(caller)}`;
  }

  close(): void {
    this.#opened?.then(({ server }) => server.close()).catch(() => {});
  }

  #once(open: () => Promise<Opened>): Promise<Opened> {
    this.#opened ??= open().catch((error) => {
      this.#opened = undefined;
      throw error;
    });
    return this.#opened;
  }

  async #open(text: string): Promise<Opened> {
    const { keys, dataDir, shutdown } = this.parts;
    const address = parseAddress(text);
    if ("path" in address || !this.#api)
      throw invalid("--console takes HOST:PORT, such as 127.0.0.1:7080.");
    const named = this.options.consoleUrl?.trim();
    if (named !== undefined && !(/^https?:\/\/[^/]+\/?$/i.test(named) && URL.canParse(named)))
      throw invalid(
        "--console-url takes a URL without a path, such as https://console.example.com.",
      );
    if (!named && ["0.0.0.0", "::"].includes(address.host))
      throw invalid(`Give --console-url too, with the name under which browsers reach ${text}.`);
    const sessions = new Sessions(keys, await dataDir.secret("token"));
    const origins: URL[] = named ? [new URL(named)] : [];
    // An upload may take any time.
    const server = createServer(
      { requestTimeout: 0, headersTimeout: 60_000 },
      consoleHandler({ ...this.#api, sessions, origins, shutdown }),
    );
    server.emit("listening");
    const accept = transportFor(address, this.options, ["http/1.1"])((socket: Socket) =>
      server.emit("connection", socket),
    );
    const listener = await listen(address, accept, "--console");
    const port = Number(listener.address.replace(/.*:/, ""));
    const hosts = [address.host, ...(isLoopback(address.host) ? ["localhost"] : [])];
    origins.push(
      ...hosts.map(
        (host) =>
          new URL(formatAddress({ host, port, scheme: usesTls(address) ? "https" : "http" })),
      ),
    );
    return { ...listener, sessions, origin: origins[0]?.origin ?? "" };
  }
}
