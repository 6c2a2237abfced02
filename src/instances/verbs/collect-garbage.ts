import { messageOf } from "../../core/errors.js";
import { required } from "../../core/required.js";
import type { CollectGarbageRequest } from "../../gen/barista/node/v1alpha1/images_pb.js";
import { CollectGarbageRequestSchema } from "../../gen/barista/node/v1alpha1/images_pb.js";
import { EventType } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { CompactionNeeds } from "../compaction.js";
import { collectPages, compactSharedLayers, compactSnapshot, inPageStore } from "../compaction.js";
import type { Custody } from "../custody.js";
import type { ImageUsersNeeds } from "../image-needs.js";
import { checkNoStrays, imageNeeds } from "../image-needs.js";
import { condemn, deleteImagesStep } from "../steps/image-removal.js";
import type { TidyingNeeds } from "../tidying.js";
import { allInstanceIds, tidyDisk } from "../tidying.js";
import type { Run } from "../verb.js";
import { defineVerb } from "../verb.js";

const MAX_NAMED_FAILURES = 5;

export function collectGarbageVerb(
  needs: ImageUsersNeeds & CompactionNeeds & TidyingNeeds & { custody: Custody },
) {
  const { journal, images, snapshots, compactor } = needs;

  async function chooseImages(run: Run<CollectGarbageRequest>): Promise<void> {
    const { request } = run;
    await checkNoStrays(needs);
    const stored = await images.list();
    const { read } = journal;
    const needed = imageNeeds(read);
    const names = read.imageNames();

    const isNamed = (digest: string) => names.some((name) => name.digest === digest);
    const isGarbage = ({ digest }: { digest: string }) =>
      !needed.has(digest) && (request.all || !isNamed(digest));
    condemn(run, names.filter(isGarbage), stored.filter(isGarbage));
  }

  async function scrubPages(run: Run): Promise<void> {
    const findings = await compactor
      .scrub(run.signal)
      .catch((error) => [`the scrub failed: ${messageOf(error)}`]);
    for (const finding of findings.slice(0, MAX_NAMED_FAILURES)) run.degrade(inPageStore(finding));
    // The operation's summary is short, and the events name every file.
    const rest = findings.slice(MAX_NAMED_FAILURES);
    for (const finding of rest) run.emit(EventType.DEGRADATION, inPageStore(finding));
    if (rest.length > 0) run.degrade(`"barista events" has ${rest.length} more such findings`);
  }

  async function collectAllPages(run: Run): Promise<void> {
    // A collection would remove some of the damage unseen, and a failing disk is worth knowing of.
    await scrubPages(run);
    const collecting = collectPages(needs, "all", run.signal);
    for (const fault of await collecting.catch((error) => [messageOf(error)])) {
      run.degrade(`the page store was not wholly collected: ${fault}`);
    }
    await needs.custody
      .collect(run.signal)
      .catch((error) => run.degrade(`the bucket was not collected: ${messageOf(error)}`));
  }

  /** One that fails does not hold up the others. */
  async function compactSnapshots(run: Run): Promise<void> {
    const removed = required(run.operation.removed, "what was removed");
    const all = Array.from(journal.read.scanManifests(), (it) => it.snapshot.snapshotId);
    let failures = 0;
    const fail = (what: string, error: unknown) => {
      if (++failures <= MAX_NAMED_FAILURES) run.degrade(`${what}: ${messageOf(error)}`);
    };
    // This comes first, because the layers that instances let go of can then be compacted.
    for (const id of allInstanceIds(journal.read)) {
      await tidyDisk(needs, id, "all", run.signal).catch((error) =>
        fail(`the disk's layers of instance ${id} were not merged`, error),
      );
    }
    for (const [done, snapshotId] of all.entries()) {
      run.showProgress(`${done} of ${all.length}`);
      try {
        if (await compactSnapshot(needs, snapshotId, "all", run.signal)) {
          removed.compactedSnapshots++;
        }
      } catch (error) {
        fail(`snapshot ${snapshotId} was not compacted`, error);
      }
    }
    for (const [snapshotId, error] of await compactSharedLayers(needs, "all", run.signal)) {
      fail(`snapshot ${snapshotId} was not compacted`, error);
    }
    const unnamed = failures - MAX_NAMED_FAILURES;
    if (unnamed > 0) run.degrade(`nor were ${unnamed} more`);
  }

  async function countingSavings(run: Run, work: (run: Run) => Promise<void>): Promise<void> {
    const stored = async () =>
      (await snapshots.size()).allocatedBytes + (await compactor.size()).allocatedBytes;
    const before = await stored();
    await work(run);
    const saved = before - (await stored());
    // Instances may have been paused meanwhile.
    if (saved > 0n) required(run.operation.removed, "what was removed").snapshotBytes += saved;
  }

  return defineVerb({
    kind: "collect_garbage",
    request: CollectGarbageRequestSchema,
    steps: [
      { name: "choose-images", run: chooseImages },
      deleteImagesStep(journal, images),
      // This comes first, because it makes the room that compaction needs.
      { name: "collect-pages", run: (run) => countingSavings(run, collectAllPages) },
      { name: "compact-snapshots", run: (run) => countingSavings(run, compactSnapshots) },
    ],
  });
}
