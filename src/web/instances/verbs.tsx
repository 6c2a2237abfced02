// What can be done to one instance, or to many.
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { ulid } from "ulid";
import { listSnapshots } from "../../client/lists.js";
import { perform } from "../../client/operations.js";
import {
  type Instance,
  SnapshotOrigin,
  InstanceState as State,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { connection, isOwn, rpc, startDownload, useRights } from "../session.js";
import { counted, durationIn, errorText, idOf, nameOf } from "../texts.js";
import { act, ask, notify } from "../ui/actions.js";
import { Button } from "../ui/parts.js";
import { askToFork, NAME } from "./forms.js";

const STOP_GRACE_SECONDS = 10;
/** Each holds one of the browser's few connections. */
const AT_ONCE = 3;
const MAX_NAMED = 8;

interface Verb {
  label: string;
  fits(instance: Instance): boolean;
  run(instances: Instance[]): unknown;
  isForAdmins?: boolean;
  isForOne?: boolean;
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
    label: "Schedule",
    fits: hasDisk,
    run: (instances) =>
      ask({
        title: `When should ${namesOf(instances)} be awake?`,
        fields: {
          alarm: {
            label: "Wake in",
            hint: "Such as 2h. Empty leaves the alarm, and none clears it.",
          },
          lease: {
            label: "Keep awake for",
            hint: "At most 24h. Empty leaves it, and none ends it.",
          },
        },
        verb: "Save",
        run({ alarm, lease }) {
          const [inSeconds, seconds] = [durationIn(alarm), durationIn(lease)];
          const wakeAt = inSeconds ? timestampFromMs(Date.now() + 1000 * inSeconds) : undefined;
          return forEach(instances, async (instanceId) => {
            if (alarm.trim()) await rpc.setWake({ instanceId, wakeAt });
            return lease.trim() ? rpc.keepAwake({ instanceId, lease: "console", seconds }) : {};
          });
        },
      }),
  },
  {
    label: "Commit",
    isForOne: true,
    fits: hasDisk,
    run: (instances) =>
      ask({
        title: `Make an image of the disk of ${namesOf(instances)}`,
        fields: {
          name: {
            label: "Image",
            hint: "A name that is in use moves to the new image.",
            isRequired: true,
          },
        },
        verb: "Commit",
        run: ({ name }) =>
          forEach(instances, (source) =>
            perform(connection, "commitInstance", { source, name: name.trim() }),
          ),
      }),
  },
  {
    label: "Export",
    isForOne: true,
    fits: hasDisk,
    run: atOnce(async (instanceId) => {
      const done = await perform(connection, "exportCapsule", { source: instanceId });
      await startDownload({ instanceId, capsuleId: done.capsuleId });
      return done;
    }),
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
    (it) =>
      mayWrite &&
      (isAdmin || !it.isForAdmins) &&
      (instances.length === 1 || !it.isForOne) &&
      instances.some(it.fits),
  ).map(({ label, fits, run, destroys }) => (
    <Button key={label} kind={destroys ? "danger" : ""} onClick={() => run(instances.filter(fits))}>
      {label}
    </Button>
  ));
}
