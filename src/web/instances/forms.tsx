// The forms that make an instance, or change one.
import { ulid } from "ulid";
import { perform } from "../../client/operations.js";
import type { Instance } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { go } from "../router.js";
import { connection, rpc } from "../session.js";
import { durationIn, idOf, nameOf, numberIn, spanText, wordsIn } from "../texts.js";
import { ask } from "../ui/actions.js";

export const NAME = { label: "Name", hint: "Optional. Letters, digits and dashes." };
const TTL = { label: "Pause when idle for", hint: "Such as 5m or 1h30m. Empty means never." };
const PORTS = { label: "Ports to publish", hint: "Such as 3000, 8000." };

/** A template's name serves as a snapshot's id. */
export function askToFork(
  source: { sourceInstanceId: string } | { sourceSnapshotId: string },
  title: string,
): void {
  ask({
    title: `Fork ${title}`,
    text: "The new instance goes on from the same memory and disk.",
    fields: { name: NAME },
    verb: "Fork",
    async run({ name }) {
      const request = {
        ...source,
        targetInstanceId: ulid(),
        policy: { name: name.trim() },
        policyMask: { paths: ["name"] },
      };
      const done = await perform(connection, "forkInstance", request);
      go(`/instances/${done.instanceId}`);
      return done;
    },
  });
}

export function askToRun(initial = ""): void {
  ask({
    title: "New instance",
    fields: {
      image: { label: "Image", hint: "Such as python:3.13-slim.", isRequired: true, initial },
      name: NAME,
      command: {
        label: "Command",
        hint: "For the shell. Empty takes the image's, and the instance stays up when that ends.",
      },
      memory: { label: "Memory in MiB", hint: "Empty takes the node's default." },
      ttl: { ...TTL, initial: "5m" },
      ports: PORTS,
    },
    verb: "Run",
    async run({ image, name, command, memory, ttl, ports }) {
      const process = command.trim() ? { startCmd: ["/bin/sh", "-c", command] } : { staysUp: true };
      const resources = { memMib: BigInt(numberIn(memory)) };
      const policy = {
        name: name.trim(),
        ttlSeconds: BigInt(durationIn(ttl)),
        ports: wordsIn(ports).map((it) => ({ port: numberIn(it) })),
      };
      const { image: oci } = await perform(connection, "pullImage", {
        image: image.trim(),
        ifMissing: true,
      });
      const value = { spec: { instanceId: ulid(), template: { oci }, process, resources }, policy };
      const done = await perform(connection, "runInstance", { source: { case: "create", value } });
      go(`/instances/${done.instanceId}`);
      return done;
    },
  });
}

export function askToChange(instance: Instance): void {
  const instanceId = idOf(instance);
  const { name = "", ttlSeconds = 0n, ports = [] } = instance.policy ?? {};
  const { memMib, vcpu, diskMib } = instance.resources ?? {};
  const published = ports.map(({ port }) => port);
  ask({
    title: `Settings of ${nameOf(instance)}`,
    fields: {
      name: { ...NAME, initial: name },
      ttl: { ...TTL, label: "Time to live when idle", initial: spanText(ttlSeconds) },
      ports: { ...PORTS, initial: published.join(", ") },
      memory: { label: "Memory in MiB", hint: "Sizes can only grow.", initial: `${memMib}` },
      processors: { label: "Processors", initial: `${vcpu}` },
      disk: { label: "Disk in MiB", initial: `${diskMib}` },
    },
    verb: "Save",
    async run(values) {
      const wanted = wordsIn(values.ports).map((it) => numberIn(it));
      const resources = {
        memMib: BigInt(numberIn(values.memory)),
        vcpu: numberIn(values.processors),
        diskMib: BigInt(numberIn(values.disk)),
      };
      await rpc.updateInstance({
        instanceId,
        policy: { name: values.name.trim(), ttlSeconds: BigInt(durationIn(values.ttl)) },
        updateMask: { paths: ["name", "ttl_seconds"] },
        portChanges: [
          ...wanted.filter((it) => !published.includes(it)).map((port) => ({ port })),
          ...published
            .filter((it) => !wanted.includes(it))
            .map((port) => ({ port, unpublish: true })),
        ],
      });
      const isSame =
        resources.memMib === memMib && resources.vcpu === vcpu && resources.diskMib === diskMib;
      return isSame || perform(connection, "resizeInstance", { instanceId, resources });
    },
  });
}
