// What can be done to one instance, or to many.
import { ulid } from "ulid";
import { listSnapshots } from "../../client/lists.js";
import { perform } from "../../client/operations.js";
import {
  type Instance,
  SnapshotOrigin,
  InstanceState as State,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { go } from "../router.js";
import { connection, isOwn, rpc, useRights } from "../session.js";
import {
  counted,
  durationIn,
  errorText,
  idOf,
  nameOf,
  numberIn,
  spanText,
  wordsIn,
} from "../texts.js";
import { act, ask, notify } from "../ui/actions.js";
import { Button } from "../ui/parts.js";

const STOP_GRACE_SECONDS = 10;
/** Each holds one of the browser's few connections. */
const AT_ONCE = 3;
const MAX_NAMED = 8;
const NAME = { label: "Name", hint: "Optional. Letters, digits and dashes." };
const TTL = { label: "Pause when idle for", hint: "Such as 5m or 1h30m. Empty means never." };
const PORTS = { label: "Ports to publish", hint: "Such as 3000, 8000." };

interface Verb {
  label: string;
  fits(instance: Instance): boolean;
  run(instances: Instance[]): unknown;
  isForAdmins?: boolean;
  destroys?: boolean;
}

const isIn =
  (...states: State[]) =>
  ({ state, held }: Instance) =>
    !held && states.includes(state);
const hasDisk = isIn(State.RUNNING, State.PAUSED, State.STOPPED);

export const resume = (value: string) =>
  perform(connection, "resumeInstance", { target: { case: "instanceId", value } });

/** An administrator's selection may reach into other projects. */
function namesOf(instances: Instance[]): string {
  const [named, more] = [instances.slice(0, MAX_NAMED), instances.slice(MAX_NAMED)];
  const names = named.map((it) => (isOwn(it.project) ? "" : `${it.project}/`) + nameOf(it));
  const counts = [...Map.groupBy(more, ({ project }) => project)].map(
    ([project, some]) => `${some.length} more in ${project}`,
  );
  return [...names, ...counts].join(", ");
}

/** One that fails does not hold up the rest. */
async function forEach(instances: Instance[], work: (instanceId: string) => Promise<object>) {
  const [queue, failures, shortfalls] = [instances.values(), [] as string[], [] as string[]];
  async function worker(): Promise<void> {
    for (const it of queue) {
      await work(idOf(it)).then(
        (result) =>
          "degraded" in result &&
          result.degraded &&
          shortfalls.push(`for ${nameOf(it)}, ${result.degraded}`),
        (error) => failures.push(`${nameOf(it)}: ${errorText(error)}`),
      );
    }
  }
  await Promise.all(Array.from({ length: AT_ONCE }, worker));
  const count = instances.length > 1 ? `${failures.length} of ${instances.length} failed.\n` : "";
  if (failures.length > 0) throw new Error(count + failures.slice(0, MAX_NAMED).join("\n"));
  return { degraded: shortfalls.slice(0, MAX_NAMED).join("; ") };
}

const atOnce =
  (work: (instanceId: string) => Promise<object>, done?: string) => (instances: Instance[]) =>
    act(() => forEach(instances, work).then((result) => (done && notify(done)) || result));

const VERBS: Verb[] = [
  { label: "Resume", fits: isIn(State.PAUSED, State.FAILED), run: atOnce(resume) },
  {
    label: "Start",
    fits: isIn(State.CREATED, State.STOPPED, State.FAILED),
    run: atOnce((instanceId) => perform(connection, "startInstance", { instanceId })),
  },
  {
    label: "Pause",
    fits: isIn(State.RUNNING),
    run: atOnce((instanceId) => perform(connection, "pauseInstance", { instanceId })),
  },
  {
    label: "Snapshot",
    fits: hasDisk,
    run: (instances) =>
      ask({
        title: `Take a snapshot of ${namesOf(instances)}`,
        fields: { name: NAME },
        verb: "Take it",
        run: ({ name }) =>
          forEach(instances, (instanceId) =>
            perform(connection, "createSnapshot", { instanceId, name: name.trim() }),
          ),
      }),
  },
  {
    label: "Fork",
    fits: hasDisk,
    run: ([first, ...others]) =>
      first && others.length === 0
        ? askToFork({ sourceInstanceId: idOf(first) }, nameOf(first))
        : atOnce((source) =>
            perform(connection, "forkInstance", { source, targetInstanceId: ulid() }),
          )([first ?? [], others].flat()),
  },
  {
    label: "Back up",
    fits: (it) => hasDisk(it) && !!it.backup,
    run: atOnce((instanceId) => rpc.backUpInstance({ instanceId }), "The backup is in the bucket."),
  },
  {
    label: "Move",
    isForAdmins: true,
    fits: (it) => hasDisk(it) && !!it.nodeId,
    run: (instances) =>
      ask({
        title: `Move ${namesOf(instances)}`,
        fields: {
          node: {
            label: "Node",
            hint: "Its id, address or host name. Empty takes any that has room.",
          },
        },
        verb: "Move",
        run: ({ node }) =>
          forEach(instances, (instanceId) =>
            perform(connection, "moveInstance", { instanceId, node }),
          ),
      }),
  },
  {
    label: "Recover",
    isForAdmins: true,
    fits: ({ held }) => held,
    run: (instances) =>
      ask({
        title: `Recover ${namesOf(instances)}?`,
        text: "What was done since the last upload is lost. Make sure first that the lost node no longer runs.",
        verb: "Recover",
        destroys: true,
        run: () => forEach(instances, (instanceId) => rpc.recoverInstance({ instanceId })),
      }),
  },
  {
    label: "Stop",
    fits: isIn(State.RUNNING, State.PAUSED, State.FAILED),
    run: (instances) =>
      ask({
        title: `Stop ${namesOf(instances)}?`,
        text: "All processes end, and what they have in memory is lost. The disk stays. To keep the memory, pause instead.",
        verb: "Stop",
        destroys: true,
        run: () =>
          forEach(instances, (instanceId) =>
            perform(connection, "stopInstance", { instanceId, graceSeconds: STOP_GRACE_SECONDS }),
          ),
      }),
  },
  {
    label: "Destroy",
    destroys: true,
    fits: ({ state }) => state !== State.DESTROYED,
    run: (instances) => act(() => askToDestroy(instances)),
  },
];

async function askToDestroy(instances: Instance[]): Promise<void> {
  const ids = new Set(instances.map(idOf));
  const snapshots = (
    await listSnapshots(connection, ids.size === 1 ? [...ids][0] : undefined)
  ).filter((it) => ids.has(it.instanceId) && it.origin !== SnapshotOrigin.PAUSE);
  const names = snapshots
    .flatMap(({ name }) => name || [])
    .slice(0, MAX_NAMED)
    .join(", ");
  const also =
    snapshots.length > 0
      ? `, and ${counted(snapshots.length, "snapshot")}${names && ` (${names})`}`
      : "";
  ask({
    title: `Destroy ${counted(ids.size, "instance")}?`,
    text: `This deletes the memory, the disk and the logs of ${namesOf(instances)}${also}. It cannot be undone. Forks, templates and volumes stay.`,
    verb: "Destroy",
    destroys: true,
    run: () =>
      forEach(instances, (instanceId) => perform(connection, "destroyInstance", { instanceId })),
  });
}

/** Each verb acts on those of the instances that it fits. */
export function Verbs({ instances }: { instances: Instance[] }) {
  const { isAdmin, mayWrite } = useRights();
  return VERBS.filter(
    (it) => mayWrite && (isAdmin || !it.isForAdmins) && instances.some(it.fits),
  ).map(({ label, fits, run, destroys }) => (
    <Button key={label} kind={destroys ? "danger" : ""} onClick={() => run(instances.filter(fits))}>
      {label}
    </Button>
  ));
}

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
