import { Background, SECOND_MS } from "../core/background.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Verb } from "../instances/verb.js";
import { keepBusyAwake } from "../sleep/busy.js";
import { resumeDrained, watchForEndOfDrain } from "../sleep/drain.js";
import { Scheduler } from "../sleep/scheduler.js";
import { stopTheDead, supervise } from "../supervisor/supervisor.js";
import { compactUnused, giveWayToWakes } from "../upkeep/compaction.js";
import { watchDiskSpace } from "../upkeep/disk-space.js";
import { repairFirewall } from "../upkeep/firewall.js";
import { destroyLeftSteps, destroyLeftVolumeHelpers } from "../upkeep/helpers.js";
import { prune } from "../upkeep/retention.js";
import { reportPageDamage, scrub } from "../upkeep/scrub.js";
import { watchStandbys } from "../upkeep/standby.js";
import { sweep } from "../upkeep/sweep.js";
import { tidyDisks } from "../upkeep/tidying.js";
import { followWithChecksums, verifyStored } from "../upkeep/verification.js";
import type { NodeParts } from "./wiring.js";

const MINUTE_MS = 60_000;
const HOUR_MS = 60 * MINUTE_MS;
const SWEPT_A_MINUTE = 1000;

export interface BackgroundOptions {
  /** How long events, ended operations and destroyed instances stay in the journal. */
  eventRetentionMs: number;
  /** How long a snapshot goes unused before it is compacted. 0 leaves that to `barista gc`. */
  compactAfterMs: number;
  /** Whether the instances' usage is stored every minute, and not only when somebody asks. */
  metersUsage?: boolean;
  /** Those of a bucket and of a fleet. */
  furtherVerbs?: Verb[];
}

/**
 * Takes up what an earlier node left, and starts all that a node does unasked. When this resolves,
 * every instance's state is true or is that of an operation in progress.
 */
export async function startBackground(
  parts: NodeParts,
  options: BackgroundOptions,
  signal: AbortSignal,
): Promise<void> {
  const { eventRetentionMs, compactAfterMs } = options;
  const { journal, engine, clock, log } = parts;
  const background = new Background(clock, log, signal);
  reportPageDamage(parts, log);
  engine.recover([...Object.values(parts.verbs), ...(options.furtherVerbs ?? [])]);
  await Promise.all([stopTheDead(parts, signal), watchStandbys(parts, background)]);
  await destroyLeftSteps(parts);

  new Scheduler(parts, background).start();
  keepBusyAwake(parts, background);
  supervise(parts, background);
  watchForEndOfDrain(parts);
  void watchDiskSpace(parts, background, resumeDrained(parts, signal));
  giveWayToWakes(parts);
  void verifyStored(parts, background);
  void followWithChecksums(parts, signal);
  tidyDisks(parts, background);
  if (compactAfterMs > 0) void compactUnused(parts, background, compactAfterMs);

  void background.repeat("sweep", MINUTE_MS, async () => {
    await sweep(parts);
    await destroyLeftVolumeHelpers(parts);
    // A sweep lists every folder, so a large node does it less often.
    return (
      MINUTE_MS * Math.max(1, journal.read.countInstances(InstanceState.PAUSED) / SWEPT_A_MINUTE)
    );
  });
  void background.repeat("volumes", MINUTE_MS, async () => {
    for (const volume of journal.read.projects.volumes())
      await parts.volumes.tidy(volume, { extent: "most", room: parts.room, signal });
  });
  void background.repeat("journal", MINUTE_MS, async () => {
    for (const [id, error] of journal.read.damagedRows) log.error({ id, error }, "damaged record");
  });
  void background.repeat("firewall", 2 * SECOND_MS, () => repairFirewall(parts));
  const { egress } = parts;
  if (egress) void background.repeat("egress", SECOND_MS, () => egress.revive());
  if (options.metersUsage) void background.repeat("usage", MINUTE_MS, () => parts.meter.store());
  void background.repeat("retention", Math.min(HOUR_MS, eventRetentionMs), () =>
    prune(journal, clock, eventRetentionMs),
  );

  // A node that has just started has resumes to do, and they need the disk more.
  const reported = new Set<string>();
  void background
    .sleep(HOUR_MS)
    .then(() => background.repeat("scrub", 24 * HOUR_MS, () => scrub(parts, signal, reported)));
}
