// An instance's family: each instance with its snapshots, and each fork under what it was made from.
import { listSnapshots } from "../../client/lists.js";
import { perform } from "../../client/operations.js";
import { sizeText } from "../../core/texts.js";
import {
  type Instance,
  type Snapshot,
  SnapshotKind,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { instances } from "../live.js";
import { useQuery } from "../queries.js";
import { Link } from "../router.js";
import { connection, useRights } from "../session.js";
import { useStore } from "../store.js";
import { idOf, nameOf, timeText } from "../texts.js";
import { ask } from "../ui/actions.js";
import { Button, Loaded, StateBadge } from "../ui/parts.js";
import { askToFork } from "./forms.js";

/** Each that is drawn in full costs a call. The others have their snapshots on their own pages. */
const MAX_OPEN_FORKS = 10;
const ORIGINS: Partial<Record<SnapshotOrigin, string>> = {
  [SnapshotOrigin.DISPLACED]: "Kept by a rollback",
  [SnapshotOrigin.REFUSED]: "Could not be restored",
  [SnapshotOrigin.WORKLOAD]: "Taken by the workload",
  [SnapshotOrigin.BACKUP]: "Backup",
};

interface Family {
  /** From the oldest ancestor that is left to the instance in view. */
  line: Instance[];
  forks: Map<string | undefined, Instance[]>;
}

const parentOf = ({ lineage }: Instance) => lineage?.parentInstanceId;

export function Tree({ instance }: { instance: Instance }) {
  const all = useStore(instances).data ?? new Map<string, Instance>();
  const line = [instance];
  for (
    let parent = all.get(parentOf(instance) ?? "");
    parent && !line.includes(parent);
    parent = all.get(parentOf(parent) ?? "")
  )
    line.unshift(parent);
  return (
    <ul className="card tree">
      <Branch
        instance={line[0] ?? instance}
        family={{ line, forks: Map.groupBy(all.values(), parentOf) }}
        isOpen
      />
    </ul>
  );
}

function Branch({
  instance,
  family,
  isOpen,
}: {
  instance: Instance;
  family: Family;
  isOpen: boolean;
}) {
  const isInView = idOf(instance) === idOf(family.line.at(-1) ?? instance);
  return (
    <li>
      <div className="leaf">
        <Link href={`/instances/${idOf(instance)}/snapshots`} aria-current={isInView}>
          {nameOf(instance)}
        </Link>
        <StateBadge instance={instance} />
      </div>
      {isOpen && <Offspring instance={instance} family={family} isInView={isInView} />}
    </li>
  );
}

function Offspring({
  instance,
  family,
  isInView,
}: {
  instance: Instance;
  family: Family;
  isInView: boolean;
}) {
  const id = idOf(instance);
  const query = useQuery(id, (call) => listSnapshots(connection, id, call), instance.state);
  const forks = family.forks.get(id) ?? [];
  const branches = (some: Instance[]) =>
    some.map((it) => (
      <Branch
        key={idOf(it)}
        instance={it}
        family={family}
        isOpen={forks.length <= MAX_OPEN_FORKS || family.line.some((own) => idOf(own) === idOf(it))}
      />
    ));
  return (
    <Loaded query={query}>
      {(found) => {
        const snapshots = found.filter(({ origin }) => origin !== SnapshotOrigin.PAUSE);
        const ids = new Set(snapshots.map(({ snapshotId }) => snapshotId));
        const bySource = Map.groupBy(forks, ({ lineage }) =>
          ids.has(lineage?.sourceSnapshotId ?? "") ? lineage?.sourceSnapshotId : "",
        );
        return (
          <ul>
            {snapshots.map((it) => (
              <li key={it.snapshotId}>
                <SnapshotLeaf snapshot={it} owner={instance} />
                {bySource.has(it.snapshotId) && (
                  <ul>{branches(bySource.get(it.snapshotId) ?? [])}</ul>
                )}
              </li>
            ))}
            {branches(bySource.get("") ?? [])}
            {isInView && snapshots.length === 0 && (
              <li>
                <small className="leaf">
                  It has no snapshots. Take one to roll back to, or to fork from.
                </small>
              </li>
            )}
          </ul>
        );
      }}
    </Loaded>
  );
}

function SnapshotLeaf({ snapshot, owner }: { snapshot: Snapshot; owner: Instance }) {
  const { snapshotId, name, origin, kind, sizeBytes, createdAt } = snapshot;
  const title = name || snapshotId;
  const facts = [
    timeText(createdAt),
    sizeText(sizeBytes),
    kind === SnapshotKind.DISK_ONLY && "disk only",
    ORIGINS[origin],
  ];
  const askToRollBack = () =>
    ask({
      title: `Roll ${nameOf(owner)} back to ${title}?`,
      text: "Its memory and its disk are replaced by the snapshot's. What it has now is kept as a further snapshot.",
      verb: "Roll back",
      destroys: true,
      run: () =>
        perform(connection, "resumeInstance", {
          target: { case: "snapshotId", value: snapshotId },
        }),
    });
  const askToDelete = () =>
    ask({
      title: `Delete the snapshot ${title}?`,
      text: "You can then no longer roll back to it. Its forks and templates stay.",
      verb: "Delete",
      destroys: true,
      run: () => perform(connection, "deleteSnapshot", { snapshotId }),
    });
  return (
    <div className="leaf snapshot">
      <strong>{title}</strong>
      <small>{facts.filter(Boolean).join(" · ")}</small>
      {useRights().mayWrite && (
        <div className="buttons">
          <Button label={`Roll back to ${title}`} onClick={askToRollBack}>
            Roll back
          </Button>
          <Button
            label={`Fork ${title}`}
            onClick={() => askToFork({ sourceSnapshotId: snapshotId }, title)}
          >
            Fork
          </Button>
          <Button kind="danger" label={`Delete ${title}`} onClick={askToDelete}>
            Delete
          </Button>
        </div>
      )}
    </div>
  );
}
