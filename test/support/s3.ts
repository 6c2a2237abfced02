import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdtemp } from "node:fs/promises";
import { AwsClient } from "aws4fetch";
import { S3 } from "../../src/bucket/s3.js";
import { remove } from "../../src/host/files.js";
import { eventually } from "./driver.js";

export const SERVERS = "/usr/local/lib/barista-test";
const MINIO = `${SERVERS}-minio/bin/minio`;
const MOTO = `${SERVERS}-moto/bin/moto_server`;
const [accessKeyId, secretAccessKey] = ["barista", "barista-secret"];

/** A host without micromamba has no MinIO, and moto serves in its place. */
export const S3_SERVERS = existsSync(MINIO) ? ["minio", "moto"] : ["moto"];

let started = 0;
/** Below the range of outgoing connections, so that none can take it during a restart. */
export const freePort = () =>
  24_000 + 100 * Number(process.env.VITEST_POOL_ID ?? 0) + (started++ % 100);

/** Starts a program, and gives the function that ends it. */
export async function startServer(
  [program, ...args]: string[],
  env: object,
  isUp: () => Promise<unknown>,
) {
  if (!existsSync(program))
    throw new Error(`${program} is missing. Run "sudo scripts/fleet-servers".`);
  const child = spawn(program, args, {
    env: { ...process.env, ...env },
    stdio: ["ignore", "ignore", "pipe"],
  });
  let log = "";
  child.stderr.on("data", (data) => (log = (log + data).slice(-4000)));
  const exited = once(child, "exit");
  await eventually(() => {
    if (child.exitCode !== null) throw new Error(`${program} did not start:\n${log}`);
    return isUp().catch(() => false);
  });
  return async () => {
    child.kill("SIGKILL");
    await exited;
  };
}

/** A real S3 server with the bucket `sessions`. */
export async function startS3(host = "127.0.0.1", kind = S3_SERVERS[0]) {
  const [dir, port] = [await mkdtemp("/var/tmp/barista-test-s3-"), freePort()];
  const endpoint = `http://${host}:${port}`;
  const command =
    kind === "minio"
      ? [
          MINIO,
          "server",
          "--quiet",
          "--certs-dir",
          `${dir}/certs`,
          "--address",
          `${host}:${port}`,
          `${dir}/data`,
        ]
      : [MOTO, "--host", host, "--port", String(port)];
  const settings = {
    MINIO_UPDATE: "off",
    MINIO_BROWSER: "off",
    MINIO_ROOT_USER: accessKeyId,
    MINIO_ROOT_PASSWORD: secretAccessKey,
  };
  const client = new AwsClient({
    accessKeyId,
    secretAccessKey,
    service: "s3",
    region: "us-east-1",
    retries: 0,
  });
  const stop = await startServer(
    command,
    settings,
    async () => (await client.fetch(`${endpoint}/sessions`, { method: "PUT" })).ok,
  );
  const env = {
    AWS_ENDPOINT_URL: endpoint,
    AWS_ACCESS_KEY_ID: accessKeyId,
    AWS_SECRET_ACCESS_KEY: secretAccessKey,
  };

  /** The size of each object under a prefix of the bucket. */
  async function sizesIn(url: string) {
    const [s3, { signal }] = [new S3(url, env), new AbortController()];
    const sizes = new Map<string, number>();
    for await (const name of s3.list("", signal)) {
      const { headers } = await client.fetch(`${endpoint}/${url.slice("s3://".length)}/${name}`, {
        method: "HEAD",
      });
      sizes.set(name, Number(headers.get("content-length")));
    }
    return sizes;
  }
  return { env, port, sizesIn, close: () => stop().then(() => remove(dir)) };
}
