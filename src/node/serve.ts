import { once } from "node:events";
import { createRequire } from "node:module";
import { setTimeout } from "node:timers/promises";
import type { ConnectRouter } from "@connectrpc/connect";
import type { Access } from "../api/access.js";
import { healthService } from "../api/health.js";
import { scrapeHandler } from "../api/metrics-page.js";
import { addReflection } from "../api/reflection.js";
import { connectionHandler } from "../api/server.js";
import { type Address, DEFAULT_SOCKET, isLoopback, parseAddress } from "../core/address.js";
import { messageOf } from "../core/errors.js";
import { Shutdown } from "../core/shutdown.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Health } from "../gen/grpc/health/v1/health_pb.js";
import { takeOwedChecksums } from "../upkeep/verification.js";
import { openApi } from "./api.js";
import { assemble, type NodeOptions } from "./assemble.js";
import type { BackgroundOptions } from "./background.js";
import { startBackground } from "./background.js";
import { type ConsoleOptions, WebConsole } from "./console.js";
import { DataDir } from "./data-dir.js";
import { type GatewayOptions, type OpenGateway, planGateway } from "./gateway.js";
import { type Listener, listen } from "./listen.js";
import { openLog } from "./log.js";
import { collectMetrics } from "./metrics.js";
import { transportFor } from "./tls.js";

/** How long a node that is told to stop lets operations finish. The next node takes up the rest. */
const SHUTDOWN_GRACE_MS = 20_000;
const CHECKSUMS_GRACE_MS = 60_000;

export interface ServeOptions
  extends NodeOptions,
    GatewayOptions,
    ConsoleOptions,
    Omit<BackgroundOptions, "metersUsage" | "furtherVerbs"> {
  dataDir: string;
  /** Socket paths and HOST:PORT addresses. The default is DEFAULT_SOCKET. */
  listen: string[];
  /** Serves TCP on loopback without a token. */
  allowAnonymous: boolean;
  /** An address that serves only the metrics, to anyone. */
  metrics?: string;
  logLevel: string;
}

/** Runs a node until SIGTERM or SIGINT. Its sandboxes run on. */
export async function serve(options: ServeOptions): Promise<void> {
  const addresses = (options.listen.length > 0 ? options.listen : [DEFAULT_SOCKET]).map(
    parseAddress,
  );
  const transports = addresses.map((address) => ({
    address,
    secure: transportFor(address, options),
  }));
  const openGateway = planGateway(options);
  const stopRequested = Promise.race([once(process, "SIGTERM"), once(process, "SIGINT")]);
  const { log, droppedLines } = openLog(options.logLevel);
  // What a sandbox is given must be readable in it. The data directory is what keeps others out.
  process.umask(0o022);

  const dataDir = await DataDir.claim(options.dataDir);
  const { nodeId, parts: node, store, close } = await assemble(dataDir, options, log);
  const { version }: { version: string } = createRequire(import.meta.url)("../../package.json");
  const fleetInfo = store && { bucket: store.url, advertise: options.advertise?.trim() };
  const own = {
    ...node,
    identity: { nodeId, agentVersion: version, fleet: fleetInfo },
    file: (name: string) => dataDir.file(name),
  };
  const shutdown = new Shutdown();
  const metrics = collectMetrics(node, droppedLines);

  const listeners: Listener[] = [];
  let scrapePort: Listener | undefined;
  let peerPort: Listener | undefined;
  const webConsole = new WebConsole({ ...node, dataDir, shutdown }, options);
  let gateway: OpenGateway | undefined;
  const supervision = new AbortController();
  try {
    const hosts =
      store &&
      (await (await import("./hosts.js")).joinHosts(own, store, options, supervision.signal));
    const member = hosts?.member;
    const parts = { ...own, backups: hosts?.backups, fleet: member?.fleet, route: member?.route };
    await startBackground(
      node,
      { ...options, metersUsage: true, furtherVerbs: hosts?.verbs },
      supervision.signal,
    );
    await hosts?.start();
    gateway = await openGateway?.(parts, dataDir, shutdown, log);
    const consoleLink = webConsole.linkFor.bind(webConsole);
    const api = openApi({ ...parts, endpoints: gateway?.endpoints, consoleLink }, shutdown);
    const consoleUrl = await webConsole.start(api);
    const routes = (router: ConnectRouter) =>
      addReflection(
        router.service(NodeAgent, api.service).service(Health, healthService(shutdown.begun)),
      );
    for (const { address, secure } of transports) {
      const access = await accessTo(address, options, dataDir);
      listeners.push(
        await listen(
          address,
          secure(connectionHandler({ routes, keys: node.keys, metrics, shutdown }, access)),
        ),
      );
    }
    if (member && options.advertise) {
      const forPeers = {
        routes: (router: ConnectRouter) => routes(member.addPeerService(router)),
        keys: node.keys,
        metrics,
        shutdown,
      };
      const accept = member.acceptor(connectionHandler(forPeers, "peer"), gateway?.accept);
      peerPort = await listen(parseAddress(options.advertise), accept, "--advertise");
    }
    if (options.metrics) {
      scrapePort = await listen(parseAddress(options.metrics), scrapeHandler(metrics), "--metrics");
    }
    log.info(
      { nodeId, version, dataDir: dataDir.path, metrics: scrapePort?.address },
      "node started",
    );
    for (const { address } of listeners) console.log(`LISTENING ${address}`);
    if (gateway) console.log(`GATEWAY ${gateway.address}`);
    if (consoleUrl) console.log(`CONSOLE ${consoleUrl}`);
    const { outOfDate = new AbortController().signal } = store ?? {};
    if (!outOfDate.aborted) await Promise.race([stopRequested, once(outOfDate, "abort")]);
    outOfDate.throwIfAborted();
    log.info("node stopping");
  } finally {
    shutdown.begin();
    scrapePort?.server.close();
    webConsole.close();
    peerPort?.server.close();
    gateway?.server.close();
    for (const { server } of listeners) server.close();
    supervision.abort();
    const atRest = node.engine.stop().then(() => node.standbys.dropAll());
    await Promise.race([atRest, setTimeout(SHUTDOWN_GRACE_MS)]);
    await shutdown.end();
    await takeOwedChecksums(node, AbortSignal.timeout(CHECKSUMS_GRACE_MS));
    await node.meter
      .store()
      .catch((error) => log.warn({ error: messageOf(error) }, "usage is lost"));
    await close();
    dataDir.release();
  }
  log.info("node stopped");
}

async function accessTo(
  address: Address,
  options: ServeOptions,
  dataDir: DataDir,
): Promise<Access> {
  if ("path" in address) return "socket";
  return options.allowAnonymous && isLoopback(address.host)
    ? "anonymous"
    : { token: await dataDir.secret("token") };
}
