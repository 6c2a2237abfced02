import type { Capsules } from "../../capsules/capsules.js";
import type { ResumeInstanceRequestSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Room } from "../../host/room.js";
import type { ImageStore } from "../../images/image-store.js";
import type { MadeImages } from "../../images/made-images.js";
import type { Journal } from "../../journal/journal.js";
import type { LogStore } from "../../logs/log-store.js";
import type { VolumeStore } from "../../volumes/volume-store.js";
import type { Addresses } from "../addresses.js";
import type { Capacity } from "../admission/capacity.js";
import type { CompactionNeeds } from "../compaction.js";
import type { Custody } from "../custody.js";
import type { Host } from "../host.js";
import type { OpenRequests } from "../open-requests.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotFiles } from "../snapshot-catalog.js";
import { SnapshotCatalog } from "../snapshot-catalog.js";
import type { Standbys } from "../standbys.js";
import { Capturer } from "../steps/capture.js";
import { Copies } from "../steps/copies.js";
import { Restorer } from "../steps/restore.js";
import { Teardown } from "../steps/teardown.js";
import type { Engine, Verb } from "../verb.js";
import { buildTemplateVerb } from "./build-template.js";
import { captureSourceStep, snapshotVerbs } from "./checkpoint.js";
import { collectGarbageVerb } from "./collect-garbage.js";
import { commitVerb } from "./commit.js";
import { createVerb } from "./create.js";
import { deleteSnapshotVerb } from "./delete-snapshot.js";
import { destroyVerb } from "./destroy.js";
import { deleteCapsuleVerb, exportCapsuleVerb } from "./export-capsule.js";
import { forkVerb } from "./fork.js";
import { forkManyVerb } from "./fork-many.js";
import { importCapsuleVerb } from "./import-capsule.js";
import { pauseVerb } from "./pause.js";
import { pullVerb } from "./pull.js";
import { pushVerb } from "./push.js";
import { removeImageVerb } from "./remove-image.js";
import { resizeVerbs } from "./resize.js";
import { resumeVerb } from "./resume.js";
import { runVerb } from "./run.js";
import { startVerb } from "./start.js";
import { stopVerb } from "./stop.js";
import { createTemplateVerb, deleteTemplateVerb } from "./templates.js";
import { volumeVerbs } from "./volumes.js";

interface Parts {
  host: Host;
  journal: Journal;
  engine: Engine;
  custody: Custody;
  sandboxes: Sandboxes;
  standbys: Standbys;
  capacity: Capacity;
  addresses: Addresses;
  requests: OpenRequests;
  images: Pick<ImageStore, "get" | "pull" | "push" | "list" | "remove">;
  madeImages: Pick<MadeImages, "commit">;
  volumes: Pick<VolumeStore, "create" | "hasFiles" | "remove">;
  capsules: Pick<Capsules, keyof Capsules>;
  logs: Pick<LogStore, "record" | "remove" | "skipEarlierOutput">;
  snapshots: SnapshotFiles;
  compactor: CompactionNeeds["compactor"];
  room: Room;
}

export interface VerbOptions {
  /** How many of the snapshots that the node makes unasked are kept for each instance. */
  keepAutomaticSnapshots: number;
  /** The standby of a new instance that names none, in seconds. */
  standby?: number;
}

/** Makes every kind of operation that a journal may hold, and gives each what it declares. */
export function defineVerbs(given: Parts, options: VerbOptions) {
  const { host, journal, engine, addresses, images, logs, snapshots, room, standbys, capacity } =
    given;
  const catalog = new SnapshotCatalog(journal, snapshots, host, options.keepAutomaticSnapshots);
  const copies = new Copies(snapshots, room);
  const capturer = new Capturer(catalog, copies);
  const restorer = new Restorer(host, catalog, copies, capturer, addresses, standbys, capacity);
  const parts = {
    ...given,
    catalog,
    copies,
    capturer,
    restorer,
    teardown: new Teardown(logs, images),
  };

  const create = createVerb({ ...parts, defaultStandbySeconds: options.standby ?? 0 });
  const start = startVerb(parts);
  const pause = pauseVerb(parts);
  // A stop may need a resume first, and a rollback a stop.
  const stop = stopVerb({
    ...parts,
    resume: (): Verb<typeof ResumeInstanceRequestSchema> => resume,
  });
  const resume = resumeVerb({ ...parts, pause, stop });
  const { checkpoint, createSnapshot, capture } = snapshotVerbs(parts);
  const captureSource = captureSourceStep(engine, capture);
  const fork = forkVerb({ ...parts, captureSource });
  const run = runVerb({ ...parts, create, start, fork });
  const createTemplate = createTemplateVerb({ ...parts, captureSource });
  const destroy = destroyVerb(parts);
  return {
    pull: pullVerb(parts),
    create,
    start,
    run,
    stop,
    pause,
    resume,
    checkpoint,
    createSnapshot,
    capture,
    fork,
    forkMany: forkManyVerb({ ...parts, captureSource, fork }),
    deleteSnapshot: deleteSnapshotVerb(parts),
    createTemplate,
    buildTemplate: buildTemplateVerb({ ...parts, run, createTemplate, destroy }),
    deleteTemplate: deleteTemplateVerb(parts),
    ...resizeVerbs({ ...parts, pause, resume }),
    destroy,
    commit: commitVerb({ ...parts, captureSource }),
    push: pushVerb(parts),
    ...volumeVerbs(parts),
    exportCapsule: exportCapsuleVerb({ ...parts, captureSource }),
    importCapsule: importCapsuleVerb(parts),
    deleteCapsule: deleteCapsuleVerb({ ...parts, captureSource }),
    removeImage: removeImageVerb(parts),
    collectGarbage: collectGarbageVerb(parts),
  };
}

/** What it takes to submit an operation. */
export interface Lifecycle {
  engine: Engine;
  verbs: ReturnType<typeof defineVerbs>;
}
