import { create, toBinary } from "@bufbuild/protobuf";
import { importedDigestOf } from "../../src/capsules/capsules.js";
import { recordOf, SCHEMA_VERSION } from "../../src/capsules/manifest.js";
import { BaristaError, invalid } from "../../src/core/errors.js";
import { CapsuleContentSchema } from "../../src/gen/barista/journal/v1/journal_pb.js";
import {
  CapsuleManifestSchema,
  CapsuleObjectType,
  ErrorReason,
  SizeSchema,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { OCI_ARCH } from "../../src/host/machine.js";
import { EMPTY_CONFIG } from "../../src/images/image-config.js";
import type { StoredImage } from "../../src/images/image-store.js";
import type { Capacity } from "../../src/instances/admission/capacity.js";
import type { CapsuleRecord } from "../../src/journal/records.js";
import type { Subnet } from "../../src/network/subnet.js";
import type { Foundations } from "../../src/node/wiring.js";
import type { Witness } from "./witness.js";
import type { World } from "./world.js";

export const DIGESTS = ["0", "1", "2"].map((digit) => `sha256:${digit.repeat(64)}`);
const DISK_BYTES = 2 ** 40;

export function simulatedSnapshots(world: World, witness: Witness): Foundations["snapshots"] {
  const { folders } = world;
  const write = <T>(name: string, effect: () => T, signal?: AbortSignal) =>
    world.call(name, effect, { signal, needs: ["disk"] });
  const setUsed = (id: string, isUsed: boolean) =>
    void Object.assign(folders.get(`${id}/memory`) ?? {}, { isUsed });

  return {
    folder: (id, part) => `${id}/${part}`,
    list: () => world.call("list snapshots", () => snapshotIdsIn(world)),
    begin: (id, part) =>
      write(`begin ${id}/${part}`, () => {
        folders.set(`${id}/${part}`, { isSealed: false });
        return `${id}/${part}`;
      }),
    seal: ({ snapshotId }, part) =>
      write(`seal ${snapshotId}/${part}`, () => {
        const folder = folders.get(`${snapshotId}/${part}`);
        if (!folder) throw new Error("There is no folder to seal.");
        folder.isSealed = true;
      }),
    oweChecksums() {},
    addChecksums: (id) => write(`sum ${id}`, () => {}),
    allowChanges: (id) => write(`allow changes to ${id}`, () => {}),
    copy(fromId, toId, part, signal) {
      const copy = () =>
        void folders.set(`${toId}/${part}`, {
          isSealed: false,
          ...folders.get(`${fromId}/${part}`),
        });
      return write(`copy ${fromId}/${part} to ${toId}`, copy, signal);
    },
    check: (id, part, depth) =>
      world.call(`check ${id}/${part}, ${depth}`, () => {
        const folder = folders.get(`${id}/${part}`);
        const damage = folder?.isSealed ? folder.image?.damage : "plain";
        if (!damage || (damage === "subtle" && depth === "quick" && !folder?.isDoubted)) return;
        if (folder) folder.isDoubted = true;
        throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, `${id}/${part} is damaged.`);
      }),
    expand: (id, signal) => world.call(`expand ${id}`, () => {}, { signal }),
    recipesOf: async () => [],
    markUsed: (id) => write(`mark ${id}`, () => setUsed(id, true)),
    unmarkUsed: (id) => world.call(`unmark ${id}`, () => setUsed(id, false)),
    isUsed: (id) => world.call(`isUsed ${id}`, () => !!folders.get(`${id}/memory`)?.isUsed),
    size: (id) => world.call(`size ${id}`, () => create(SizeSchema)),
    removeMemory: (id) =>
      world.call(`remove the memory of ${id}`, () => void folders.delete(`${id}/memory`)),
    remove: (id) =>
      world.call(`remove ${id}`, () => {
        witness.beforeSnapshotIsRemoved(id);
        for (const path of [`${id}/memory`, `${id}/disk`]) {
          const folder = folders.get(path);
          if (folder) world.removedFolders.set(path, folder);
          folders.delete(path);
        }
      }),
  };
}

/** The page store has a property test of its own. Here it can only take time, or fail. */
export function simulatedCompactor(world: World) {
  return {
    compact: (id) => world.call(`compact ${id}`, () => true),
    compactShared: async () => new Map(),
    collect: () => world.call("collect pages", () => []),
    size: async () => create(SizeSchema),
    scrub: async () => [],
    onDamage() {},
    giveWay() {},
  } as unknown as Foundations["compactor"];
}

export function snapshotIdsIn({ folders }: World): string[] {
  return [...new Set([...folders.keys()].map((path) => path.replace(/\/.*/, "")))];
}

/** The registry has a few images. Without a digest, a pull gives any: the tag moves. */
export function simulatedImages(world: World, witness: Witness): Foundations["images"] {
  const config = { entrypoint: [], cmd: ["work"], env: {}, workdir: "/", user: "" };
  const imageOf = (digest: string): StoredImage => ({ digest, rootfs: "", sizeBytes: 0, config });
  const { images } = world;
  let leaving: Promise<unknown> = Promise.resolve();
  return {
    get: (digest) => leaving.then(() => (images.has(digest) ? imageOf(digest) : undefined)),
    list: () => world.call("list images", () => [...images].map(imageOf)),
    async pull(_, { signal, digest = world.random.pick(DIGESTS) }) {
      await leaving;
      await world.call(`pull ${digest}`, () => images.add(digest), { signal, needs: ["disk"] });
      return imageOf(digest);
    },
    push: (digest, _, { signal }) => world.call(`push ${digest}`, () => digest, { signal }),
    async remove(digest) {
      witness.beforeImageIsRemoved(digest);
      const removing = world.call(`remove ${digest}`, () => images.delete(digest));
      leaving = Promise.allSettled([leaving, removing]);
      await removing;
    },
  };
}

export function simulatedMadeImages(world: World) {
  return {
    async commit(parent, _, { digest, config }, { signal }) {
      await world.call(`make ${digest}`, () => world.images.add(digest), {
        signal,
        needs: ["disk"],
      });
      return { ...parent, digest, config };
    },
  } as Foundations["madeImages"];
}

/** A capsule is a copy of its snapshot's folders. */
export function simulatedCapsules(world: World, witness: Witness): Foundations["capsules"] {
  const { capsules, folders } = world;
  const write = <T>(name: string, effect: () => T, signal?: AbortSignal) =>
    world.call(name, effect, { signal, needs: ["disk"] });
  const config = JSON.stringify({ architecture: OCI_ARCH, os: "linux" });
  const heldOf = ({ capsule }: CapsuleRecord) => {
    const held = capsules.get(capsule.capsuleId);
    world.demand(held, `The capsule ${capsule.capsuleId} has no files.`);
    return held ?? {};
  };
  return {
    pack: (source, { memory = "", disk }, volumes, { nowMs, signal }) =>
      write(
        `pack ${disk}`,
        () => {
          const { METADATA, IMAGE, DISK, MEMORY, VOLUME } = CapsuleObjectType;
          const digest = `sha256:${String(world.next()).padStart(64, "0")}`;
          const objects = [
            ...[METADATA, IMAGE, DISK].map((type) => ({ type })),
            ...(memory ? [{ type: MEMORY, name: "pages.img" }] : []),
            ...volumes.map(({ name }) => ({ type: VOLUME, name })),
          ].map((it) => ({ ...it, digest }));
          const content = create(CapsuleContentSchema, { source, volumes, imageConfig: config });
          const metadata = toBinary(CapsuleContentSchema, content);
          const record = recordOf(
            create(CapsuleManifestSchema, { schemaVersion: SCHEMA_VERSION, objects }),
            metadata,
            source.instance.project,
            nowMs,
          );
          const { diskContent } = folders.get(disk) ?? {};
          const { image } = folders.get(memory) ?? {};
          world.demand(
            diskContent && (!memory || image?.diskContent === diskContent),
            `${disk} is packed without its memory.`,
          );
          capsules.set(record.capsule.capsuleId, { diskContent, image: image && { ...image } });
          return record;
        },
        signal,
      ),
    verify: (record) => world.call("verify a capsule", () => void heldOf(record)),
    async unpackImage(record, { signal }) {
      const digest = importedDigestOf(record);
      await write(`unpack ${digest}`, () => world.images.add(digest), signal);
      return { digest, rootfs: "", sizeBytes: 0, config: EMPTY_CONFIG };
    },
    unpackBundle: () => write("unpack a bundle", () => {}),
    unpackVolumes: ({ content }, signal) =>
      write(
        "unpack volumes",
        () => content.volumes.map(({ name }) => world.volumes.add(name)),
        signal,
      ).then(() => {}),
    unpackSnapshot: (record, { memory = "", disk }, signal) =>
      write(
        `unpack ${disk}`,
        () => {
          const { diskContent, image } = heldOf(record);
          Object.assign(folders.get(disk) ?? {}, { diskContent });
          Object.assign(folders.get(memory) ?? {}, { image: image && { ...image } });
          witness.importedDisks.add(disk);
        },
        signal,
      ),
    remove: ({ capsuleId }) =>
      world.call(`remove ${capsuleId}`, () => void capsules.delete(capsuleId)),
    receive: () => Promise.reject(invalid("A simulated capsule has no file.")),
    async *send() {
      yield new Uint8Array(1);
    },
  };
}

export function simulatedVolumes(world: World): Foundations["volumes"] {
  const { volumes } = world;
  return {
    create: ({ name }, _, signal) =>
      world.call(`make volume ${name}`, () => void volumes.add(name), { signal, needs: ["disk"] }),
    remove: ({ name }) => world.call(`remove volume ${name}`, () => void volumes.delete(name)),
    hasFiles: ({ name }) => volumes.has(name),
    async tidy() {},
  };
}

/** A subnet so small that addresses change hands in an ordinary history. */
export function tinySubnet(): Subnet {
  const addresses = ["10.0.0.4", "10.0.0.5", "10.0.0.6"];
  const allocate = (isTaken: (address: string) => boolean) => addresses.find((it) => !isTaken(it));
  return { cidr: "10.0.0.0/29", capacity: addresses.length, allocate } as Subnet;
}

export function simulatedNetwork(world: World, subnet: Subnet): Foundations["network"] {
  return {
    subnet,
    allow: (grants) =>
      world.call("firewall", () => {
        world.openings = new Map(grants().map((it) => [it.address, it.policy.allowHostPorts]));
      }),
    repair: async () => [],
    regroup: async () => false,
    recheckConnections: async () => {},
  };
}

export function simulatedReserve(world: World): Capacity["reserve"] {
  let reservedBytes = 0;
  const freeBytes = () => (world.outages.has("disk") ? 0 : DISK_BYTES - reservedBytes);
  return {
    space: () => ({ totalBytes: DISK_BYTES, freeBytes: freeBytes(), reservedBytes }),
    claimedPath: "",
    announce() {},
    async resize(wanted) {
      const bytes = Math.min(wanted().bytes, reservedBytes + freeBytes());
      if (bytes !== reservedBytes) await world.call("resize", () => (reservedBytes = bytes));
    },
  };
}

/** The simulated workloads print nothing, but a failure to store their logs must cost no operation. */
export function simulatedLogs(world: World) {
  const write = (id: string) => world.call(`logs ${id}`, () => {}, { needs: ["disk"] });
  return {
    record: write,
    remove: write,
    skipEarlierOutput: write,
    wakeReaders() {},
  } as unknown as Foundations["logs"];
}
