// An import makes an instance as if it had been paused here when its capsule's snapshot was taken.
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import type { Capsules } from "../../capsules/capsules.js";
import { capsuleIdOf, checkManifest } from "../../capsules/manifest.js";
import { allEnded } from "../../core/all-ended.js";
import { invalid, messageOf } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import type { Admission } from "../../engine/verb.js";
import {
  EventType,
  type ImportCapsuleRequest,
  ImportCapsuleRequestSchema,
  InstanceState,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ImageStore } from "../../images/image-store.js";
import { idOf, imageDigestOf, wipeSecrets } from "../../journal/records.js";
import { secretsNamedBy } from "../../network/secret-rules.js";
import { checkQuota } from "../../projects/quotas.js";
import type { VolumeStore } from "../../volumes/volume-store.js";
import {
  importedManifest,
  importedRecord,
  keepsMemory,
  requireCapsule,
} from "../admission/capsule-spec.js";
import { checkVolumesAreFree } from "../admission/mounts.js";
import { enter } from "../admission/transitions.js";
import type { Host } from "../host.js";
import { imageNeeds } from "../image-needs.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import { claimImage, type ImageNeeds, makeDisk } from "../steps/provision.js";
import type { Restorer } from "../steps/restore.js";
import { defineVerb, type Run } from "../verb.js";
import { checkIsLocal } from "./export-capsule.js";
import { checkNewVolume } from "./volumes.js";

type ImportRun = Run<ImportCapsuleRequest>;

interface Needs extends ImageNeeds {
  host: Host;
  sandboxes: Sandboxes;
  catalog: SnapshotCatalog;
  restorer: Restorer;
  capsules: Pick<Capsules, "verify" | `unpack${"Image" | "Bundle" | "Snapshot" | "Volumes"}`>;
  volumes: Pick<VolumeStore, "hasFiles" | "remove">;
  images: ImageNeeds["images"] & Pick<ImageStore, "remove">;
}

export function importCapsuleVerb(needs: Needs) {
  const { journal, host, sandboxes, catalog, restorer, capsules, volumes } = needs;
  const capsuleOf = ({ operation }: Run) =>
    requireCapsule(journal.read.of(operation.project), operation.capsuleId);

  function admit(request: ImportCapsuleRequest, admission: Admission): void {
    const { tx, draft } = admission;
    const { project } = tx.read;
    checkIsLocal(request.storage);
    if (!request.manifest) throw invalid("The request has no manifest. GetCapsule gives it.");
    checkManifest(request.manifest);
    const capsule = requireCapsule(tx.read, capsuleIdOf(request.manifest));
    const { record, closed } = importedRecord(admission, capsule, request, {
      host,
      runtimes: sandboxes.runtimes,
    });
    const { resources, spec } = record.instance;
    for (const { name, sizeMib } of capsule.content.volumes) {
      checkNewVolume(tx.read, { name, sizeMib });
      if (volumes.hasFiles({ project, name }))
        throw invalid(
          `The node has files of a volume "${name}". "barista volume create ${name}" brings them back.`,
        );
    }
    // Paused memory keeps a volume that it writes.
    const written = spec.mounts.filter(({ readOnly }) => !readOnly);
    if (keepsMemory(capsule)) checkVolumesAreFree(tx.read.of(project), idOf(record), written);
    checkQuota(tx.read, project, "instances", 1);
    checkQuota(
      tx.read,
      project,
      "diskMib",
      capsule.content.volumes.reduce((sum, it) => sum + it.sizeMib, resources.diskMib),
    );

    for (const volume of capsule.content.volumes)
      tx.projects.addVolume({
        ...volume,
        project,
        instanceIds: [],
        createdAt: timestampFromMs(tx.nowMs),
      });
    tx.addInstance(record);
    Object.assign(draft.operation, {
      instanceId: idOf(record),
      capsuleId: capsule.capsule.capsuleId,
    });
    draft.notes.workingCopyId = newId();
    enter(tx, draft, InstanceState.CREATING);

    const known = tx.read
      .of(project)
      .projects.secrets()
      .map(({ secret }) => secret.name);
    const missing = spec.network
      ? secretsNamedBy(spec.network).filter((it) => !known.includes(it))
      : [];
    const shortfalls = [
      closed.length > 0 &&
        `these stay closed until "barista update" opens them: ${closed.join(", ")}`,
      missing.length > 0 &&
        `it uses the secrets ${missing.join(", ")}, which "barista secret set" has yet to store here`,
    ].filter((it) => it !== false);
    const { instanceId, opId } = draft.operation;
    draft.operation.degraded = shortfalls.join("; ");
    for (const message of shortfalls)
      tx.emit({ type: EventType.DEGRADATION, instanceId, opId, message });
  }

  async function unpackImage(run: ImportRun): Promise<void> {
    const capsule = capsuleOf(run);
    await capsules.verify(capsule);
    claimImage(
      run,
      needs,
      await capsules.unpackImage(capsule, { signal: run.signal, onProgress: run.showProgress }),
    );
    if (keepsMemory(capsule) && run.request.trust) await capsules.unpackBundle(capsule);
  }

  async function unpackSnapshot(run: ImportRun): Promise<void> {
    const { files } = catalog;
    const { id, record, snapshots } = run.target;
    const [capsule, snapshotId] = [capsuleOf(run), run.notes.workingCopyId];
    const disk = await files.begin(snapshotId, "disk");
    const memory = keepsMemory(capsule) ? await files.begin(snapshotId, "memory") : undefined;
    await capsules.unpackSnapshot(
      capsule,
      { memory, disk, isHostsDisk: !!snapshots.readDisk },
      run.signal,
    );
    if (!memory) return snapshots.takeDisk(id, disk).then(() => makeDisk(run));
    const manifest = importedManifest(record, capsule, host);
    await files.seal({ ...manifest.snapshot, snapshotId }, "memory");
    await files.addChecksums(snapshotId);
    await restorer.takeWorkingCopy(run, manifest, snapshotId);
  }

  async function removeUnlessNeeded(digest: string): Promise<void> {
    if (imageNeeds(journal.read).has(digest)) return;
    const claims = journal.read.projects.imageClaims().filter((it) => it.digest === digest);
    await needs.images.remove(digest);
    await journal.commit((tx) => {
      for (const claim of claims)
        if (!imageNeeds(tx.read).has(digest)) tx.projects.unclaimImage(claim);
    });
  }

  return defineVerb({
    kind: "import_capsule",
    request: ImportCapsuleRequestSchema,
    admit,
    steps: [
      { name: "unpack-image", run: unpackImage },
      { name: "unpack-volumes", run: (run) => capsules.unpackVolumes(capsuleOf(run), run.signal) },
      { name: "unpack-snapshot", run: unpackSnapshot },
    ],

    finish(run, tx) {
      run.afterwards.push(() => catalog.removeLeftovers(run));
      if (keepsMemory(capsuleOf(run))) enter(tx, run.stored, InstanceState.PAUSED);
      else
        enter(tx, run.stored, InstanceState.STOPPED, { detail: "It was imported without memory." });
    },

    /** The capsule has all that the instance had. */
    async undo(run) {
      const { project } = run.operation;
      const made = capsuleOf(run).content.volumes.map((it) => ({ ...it, project }));
      // Half an instance must not be left FAILED, from where it could be started. A sweep gets its disk.
      const removals = [run.target.destroy(), ...made.map((it) => volumes.remove(it))];
      await allEnded(removals).catch((error) =>
        run.degrade(`some of its files are left: ${messageOf(error)}`),
      );
      const digest = imageDigestOf(run.target.record);
      run.afterwards.push(
        () => catalog.removeLeftovers(run),
        () => removeUnlessNeeded(digest),
      );
      catalog.eraseAfterwards(run);
      run.store((tx) => {
        for (const volume of made) tx.projects.deleteVolume(volume);
        catalog.dropPause(run, tx);
        wipeSecrets(tx.edit(run.target.id));
        enter(tx, run.stored, InstanceState.DESTROYING);
        enter(tx, run.stored, InstanceState.DESTROYED);
      });
    },
  });
}
