import { HOLDING_STATES } from "../core/states.js";
import { ringAlarms } from "./alarms.js";
import { compactUnused, giveWayToWakes } from "./compaction.js";
import { enforceDeadlines } from "./deadlines.js";
import { watchDiskSpace } from "./disk-space.js";
import { resumeDrained, watchForEndOfDrain } from "./drain.js";
import { answerWorkloads } from "./questions.js";
import { type Context, degrade, repeat, TICK_MS } from "./repeat.js";
import { prune } from "./retention.js";
import { reportPageDamage, scrub } from "./scrub.js";
import { stopTheDead, supervise } from "./supervisor.js";
import { sweep } from "./sweep.js";
import { followWithChecksums, verifyStored } from "./verification.js";
import { whileRunning } from "./while-running.js";
import { followLogs } from "./workload-logs.js";

const MINUTE_MS = 60_000;
const HOUR_MS = 60 * MINUTE_MS;

export interface PolicySettings {
  /** How long events, ended operations and destroyed instances stay in the journal. */
  eventRetentionMs: number;
  /** How long a snapshot goes unused before it is compacted. 0 leaves that to `barista gc`. */
  compactAfterMs: number;
}

/**
 * Takes up what an earlier node left, and starts all that a node does unasked. When this resolves,
 * every instance's state is true or is that of an operation in progress.
 */
export async function startPolicies(context: Context, settings: PolicySettings): Promise<void> {
  const { eventRetentionMs, compactAfterMs } = settings;
  const { services, engine, signal } = context;
  reportPageDamage(context);
  engine.recover();
  await stopTheDead(context);
  supervise(context);
  whileRunning(context, followLogs);
  answerWorkloads(context);
  watchForEndOfDrain(context);
  const leftPaused = resumeDrained(context);
  void ringAlarms(context);
  void enforceDeadlines(context);
  void watchDiskSpace(context, leftPaused);
  giveWayToWakes(context);
  void verifyStored(context);
  void followWithChecksums(context);
  if (compactAfterMs > 0) void compactUnused(context, compactAfterMs);

  void repeat(context, "sweep", MINUTE_MS, () => sweep(context));
  void repeat(context, "journal", MINUTE_MS, reportDamagedRows(context));
  void repeat(context, "firewall", 2 * TICK_MS, () => repairFirewall(context));
  const pruneGapMs = Math.min(HOUR_MS, eventRetentionMs);
  void repeat(context, "retention", pruneGapMs, () => prune(services, eventRetentionMs));

  // A node that has just started has resumes to do, and they need the disk more.
  const reported = new Set<string>();
  services.clock.sleep(HOUR_MS, signal).then(
    () => repeat(context, "scrub", 24 * HOUR_MS, () => scrub(context, reported)),
    () => {},
  );
}

async function repairFirewall({ services }: Context): Promise<void> {
  const first = { after: "", limit: 1 };
  if (services.journal.read.instances(HOLDING_STATES, first).length === 0) return;
  if (!(await services.network?.repair())?.length) return;
  await degrade(
    services,
    "",
    "another program removed the node's firewall rules, and they are back",
  );
}

function reportDamagedRows({ services: { journal, log } }: Context) {
  return async () => {
    for (const [id, error] of journal.read.damagedRows) log.error({ id, error }, "damaged record");
  };
}
