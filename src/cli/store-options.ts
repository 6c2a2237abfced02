// The options of serve for a bucket and for a fleet.
import type { Command } from "commander";
import { UsageError } from "./failure.js";
import { duration } from "./times.js";
import { each } from "./values.js";

const DAY_SECONDS = 86_400;

interface Flags {
  store?: string;
  storeKeyFile?: string;
  offloadAfter?: number;
  backupEvery?: number;
}

export function withStoreOptions(serve: Command): Command {
  return serve
    .optionsGroup("A bucket and a fleet:")
    .option(
      "--store <url>",
      "s3://BUCKET/PREFIX, to which sessions are uploaded; it reads the AWS_ variables",
    )
    .option(
      "--store-key-file <file>",
      "the key that the bucket is encrypted under, made if it is missing (default: DATA_DIR/store-key)",
    )
    .option("--store-takeover", "recover the bucket of a fleet whose nodes are all stopped")
    .option(
      "--offload-after <time>",
      "how long an instance rests before its files leave this disk, or none (default: 1d)",
      duration,
    )
    .option(
      "--backup-every <time>",
      "how often running instances are checkpointed and uploaded (default: none)",
      duration,
    )
    .option("--etcd <url>", "a member of the fleet's etcd; may be repeated", each(String))
    .option("--etcd-ca <file>", "the PEM certificate of etcd's authority (default: the public CAs)")
    .option("--etcd-cert <file>", "the PEM certificate that this node shows to etcd")
    .option("--etcd-key <file>", "the PEM key of that certificate")
    .option(
      "--advertise <address>",
      "a HOST:PORT of this host, on which it listens for the other nodes",
    )
    .option(
      "--lost-after <time>",
      "how long this node may be silent before it counts as lost (default: 10s)",
      duration,
    )
    .optionsGroup("Options:");
}

export function storeOptions({ store, storeKeyFile, offloadAfter, backupEvery }: Flags) {
  if (!store && (storeKeyFile || offloadAfter || backupEvery))
    throw new UsageError("--store-key-file, --offload-after and --backup-every need --store.");
  return {
    offloadAfterMs: (offloadAfter ?? DAY_SECONDS) * 1000,
    backupEveryMs: (backupEvery ?? 0) * 1000,
  };
}
