import { sizeText } from "../../core/texts.js";
import {
  InstanceState,
  type NodeInfo,
  SubstrateHealth,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { instances } from "../live.js";
import { useQuery } from "../queries.js";
import { rpc, useRights } from "../session.js";
import { useStore } from "../store.js";
import { mibText } from "../texts.js";
import { Badge, Card, Facts, Figure, Loaded, Page, Table } from "../ui/parts.js";

const DISK_PARTS = [
  "disks",
  "snapshots",
  "pages",
  "images",
  "volumes",
  "capsules",
  "logs",
] as const;

export function SavedMemory() {
  let mib = 0n;
  for (const { state, standbyUntil, resources } of useStore(instances).data?.values() ?? [])
    if (state === InstanceState.PAUSED && !standbyUntil) mib += resources?.memMib ?? 0n;
  return (
    <Figure
      label="Memory saved by sleeping"
      value={mibText(mib)}
      note="What the paused ones would reserve."
    />
  );
}

export function Health() {
  const { isAdmin } = useRights();
  return (
    <Page title="Node">
      <Loaded query={useQuery("node", (call) => rpc.getNodeInfo({}, call))}>
        {(info) => (
          <>
            <div className="figures">
              <Capacity info={info} label="Memory left" of="memMib" />
              <Capacity info={info} label="Disk left" of="diskMib" />
              <SavedMemory />
            </div>
            {isAdmin && <Members />}
            <h2>Runtimes</h2>
            <Table
              rows={info.runtimes}
              keyOf={(it) => it.name}
              empty="This node has no runtime."
              columns={{
                Name: (it) => it.name,
                Health: ({ health }) =>
                  health === SubstrateHealth.UNREACHABLE ? (
                    <Badge tone="failed">unreachable</Badge>
                  ) : (
                    <Badge tone="running">healthy</Badge>
                  ),
                "Keeps memory": (it) => (it.capabilities?.memorySnapshot ? "yes" : "no"),
                Detail: (it) => it.healthDetail,
              }}
            />
            <div className="columns">
              <Card title="This node">
                <Facts
                  facts={{
                    Id: info.nodeId,
                    Version: info.agentVersion,
                    Processors: `${info.totalResources?.vcpu} × ${info.arch}`,
                    "Processor class": info.cpuClass,
                    Bucket: info.fleet?.bucket ?? "none",
                  }}
                />
              </Card>
              {isAdmin && <Disk />}
            </div>
          </>
        )}
      </Loaded>
    </Page>
  );
}

function Capacity({
  info,
  label,
  of,
}: {
  info: NodeInfo;
  label: string;
  of: "memMib" | "diskMib";
}) {
  const [left, total] = [info.allocatableResources, info.totalResources].map((it) =>
    Number(it?.[of] ?? 0),
  );
  return (
    <Figure
      label={label}
      value={mibText(left)}
      share={Math.min(1, (left ?? 0) / (total || 1))}
      note={`The host has ${mibText(total)}${of === "memMib" ? ", which the node may overcommit" : ""}.`}
    />
  );
}

function Members() {
  return (
    <>
      <h2>Nodes</h2>
      <Loaded query={useQuery("nodes", (call) => rpc.listNodes({}, call))}>
        {({ nodes }) => (
          <Table
            rows={nodes}
            keyOf={(it) => it.info?.nodeId ?? ""}
            empty="No node is known."
            columns={{
              Host: (it) => it.hostname,
              State: ({ isLost, isDrained }) =>
                isLost ? (
                  <Badge tone="failed">lost</Badge>
                ) : isDrained ? (
                  <Badge tone="held">drained</Badge>
                ) : (
                  <Badge tone="running">up</Badge>
                ),
              Id: (it) => it.info?.nodeId,
              Instances: (it) => it.instanceCount,
              "Memory left": (it) => mibText(it.info?.allocatableResources?.memMib),
            }}
          />
        )}
      </Loaded>
    </>
  );
}

function Disk() {
  return (
    <Card title="Data directory">
      <Loaded query={useQuery("disk", (call) => rpc.getDiskUsage({}, call))}>
        {(usage) => (
          <Facts
            facts={Object.fromEntries(
              DISK_PARTS.map((it) => [it, sizeText(usage[it]?.allocatedBytes)]),
            )}
          />
        )}
      </Loaded>
    </Card>
  );
}
