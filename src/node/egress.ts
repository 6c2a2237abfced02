// Where a node keeps what its egress proxy needs.
import { randomBytes } from "node:crypto";
import { join, resolve } from "node:path";
import type { Logger } from "pino";
import { invalid } from "../core/errors.js";
import { Egress } from "../egress/egress.js";
import { readIfPresent, writeDurably } from "../host/files.js";
import { RUN_ROOT } from "../host/machine.js";
import type { Journal } from "../journal/journal.js";
import type { Network } from "../network/network.js";
import type { KeyFile } from "../projects/secret-store.js";
import type { DataDir } from "./data-dir.js";

const MIN_KEY_LENGTH = 32;

export interface EgressSettings {
  /** The resolvers that instances use. The default is the host's own. */
  dns: string[];
  /** The URL of an HTTP proxy through which the egress proxy reaches the internet. */
  upstreamProxy?: string;
  /** The default is in the data directory. */
  secretKeyFile?: string;
}

interface Parts {
  nodeId: string;
  dataDir: DataDir;
  journal: Journal;
  network: Network;
  log: Logger;
}

export function openEgress(
  { nodeId, dataDir, journal, network, log }: Parts,
  options: EgressSettings,
): Egress {
  return new Egress({
    nodeId,
    folder: join(RUN_ROOT, `egress.${nodeId}`),
    authorityPath: dataDir.file("egress-authority.pem"),
    settings: {
      cidr: network.subnet.cidr,
      linkPrefix: network.linkPrefix,
      resolvers: options.dns,
      upstreamProxy: upstreamProxyOf(options),
    },
    warn: (message) => void journal.degrade("", message).catch(() => log.warn(message)),
  });
}

/** No message quotes the URL, which may hold a password. */
export function upstreamProxyOf({ upstreamProxy = "" }: EgressSettings): string {
  const text = upstreamProxy.trim();
  const url = text && !text.includes("://") ? `http://${text}` : text;
  if (!url || (URL.canParse(url) && new URL(url).protocol === "http:")) return url;
  throw invalid(
    "--upstream-proxy takes an HTTP proxy, such as http://USER:PASSWORD@proxy.example.com:3128.",
  );
}

export function secretKeyFile(
  dataDir: DataDir,
  options: Pick<EgressSettings, "secretKeyFile">,
): KeyFile {
  return keyFileAt(resolve(options.secretKeyFile ?? dataDir.file("secret-key")));
}

export function keyFileAt(path: string): KeyFile {
  return {
    path,
    async read() {
      const key = (await readIfPresent(path))?.trim();
      if (key === undefined || key.length >= MIN_KEY_LENGTH) return key;
      throw invalid(`${path} is too short for a key. Make one with "openssl rand -hex 32".`);
    },
    async make() {
      const key = randomBytes(32).toString("hex");
      await writeDurably(path, `${key}\n`);
      return key;
    },
  };
}
