import { useState } from "react";
import { commandText, imageText, sizeText, stopReasonText } from "../../core/texts.js";
import {
  type Instance,
  PortAccess,
  type PublishedPort,
  TtlAction,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { useQuery, useRepeated } from "../queries.js";
import { Link } from "../router.js";
import { rpc, useRights } from "../session.js";
import { counted, errorText, idOf, mibText, spanText, timeText } from "../texts.js";
import { Card, Facts } from "../ui/parts.js";

const SAMPLE_MS = 1000;
const MAX_SAMPLES = 120;

export function Overview({ instance }: { instance: Instance }) {
  const { spec, policy, resources, lineage, lastLimit, failure, backup, process } = instance;
  const { ports = [], ttlSeconds, ttlAction } = policy ?? {};
  const parent = lineage?.parentInstanceId;
  const stopped = stopReasonText(instance.stopReason);
  return (
    <>
      {failure && <p className="problem">It has failed: {failure.message}</p>}
      {stopped && <p className="banner">Why it stopped: {stopped}</p>}
      {lastLimit && (
        <p className="banner">
          It reached a limit at {timeText(lastLimit.at)}: {lastLimit.detail}
        </p>
      )}
      <Charts instance={instance} />
      <div className="columns">
        <Card title="Details">
          <Facts
            facts={{
              Id: idOf(instance),
              Image: imageText(instance),
              Command: commandText([...(process?.startCmd ?? []), ...(process?.args ?? [])]),
              Size: `${counted(resources?.vcpu ?? 0, "processor")}, ${mibText(resources?.memMib)} of memory, ${mibText(resources?.diskMib)} of disk`,
              "When idle": ttlSeconds
                ? `${TtlAction[ttlAction || TtlAction.PAUSE].toLowerCase()} after ${spanText(ttlSeconds)}`
                : "keep running",
              Deadline: timeText(policy?.deadline),
              Alarm: timeText(instance.wakeAt),
              Runtime: instance.runtime,
              Project: instance.project,
              Node: instance.nodeId,
              "Forked from": parent && <Link href={`/instances/${parent}`}>{parent}</Link>,
              "In the bucket":
                backup &&
                (backup.isCurrent ? "all of it" : (timeText(backup.takenAt) ?? "nothing yet")),
              "Upload failed": backup?.failure,
              Labels: Object.entries(spec?.labels ?? {})
                .map((pair) => pair.join("="))
                .join(", "),
              Created: timeText(instance.createdAt),
            }}
          />
        </Card>
        <Card title="Ports">
          {ports.length === 0 && <p>No port is published. Add one under “Settings”.</p>}
          <Facts
            facts={Object.fromEntries(
              ports.map((it) => [
                it.port || "Others",
                it.port ? (
                  <Port key={it.port} instanceId={idOf(instance)} published={it} />
                ) : (
                  "All are published."
                ),
              ]),
            )}
          />
        </Card>
      </div>
    </>
  );
}

function Port({
  instanceId,
  published: { port, access },
}: {
  instanceId: string;
  published: PublishedPort;
}) {
  const { mayWrite } = useRights();
  const { data, error } = useQuery(`${instanceId} ${port}`, async (call) =>
    mayWrite ? rpc.getEndpoint({ instanceId, port }, call) : undefined,
  );
  if (!mayWrite) return "A read-only key cannot open it.";
  if (!data) return error ? errorText(error) : "Loading…";
  return (
    <a
      href={access === PortAccess.PUBLIC ? data.url : `${data.url}/?barista_token=${data.token}`}
      target="_blank"
      rel="noreferrer"
    >
      {data.url}
    </a>
  );
}

/** The node keeps no history, so a chart begins when it is opened. */
function Charts({ instance }: { instance: Instance }) {
  const instanceId = idOf(instance);
  const [samples, setSamples] = useState<{ atMs: number; bytes: number; cpuSeconds: number }[]>([]);
  useRepeated(instanceId, SAMPLE_MS, async (signal) => {
    const usage = (await rpc.getStats({ instanceId }, { signal })).instances[0]?.usage;
    const sample = {
      atMs: Date.now(),
      bytes: Number(usage?.memoryBytes ?? 0),
      cpuSeconds: usage?.cpuSeconds ?? 0,
    };
    setSamples((earlier) => [...earlier.slice(-MAX_SAMPLES), sample]);
  });
  const loads = samples.slice(1).map((it, n) => {
    const before = samples[n] ?? it;
    return Math.max(0, (1000 * (it.cpuSeconds - before.cpuSeconds)) / (it.atMs - before.atMs));
  });
  const { memMib = 0n, vcpu = 1 } = instance.resources ?? {};
  return (
    <div className="columns">
      <Chart
        title="Memory"
        values={samples.map(({ bytes }) => bytes)}
        limit={Number(memMib << 20n)}
        textOf={(it) => sizeText(BigInt(it))}
      />
      <Chart
        title="Processor"
        values={loads}
        limit={vcpu}
        textOf={(it) => `${Math.round(100 * it)}%`}
      />
    </div>
  );
}

function Chart({
  title,
  values,
  limit,
  textOf,
}: {
  title: string;
  values: number[];
  limit: number;
  textOf(value: number): string;
}) {
  const [last, top] = [values.at(-1), Math.max(limit, ...values, 1)];
  const points = values
    .map((it, n) => `${(100 * n) / Math.max(1, values.length - 1)},${39 - (38 * it) / top}`)
    .join(" ");
  return (
    <div className="card figure">
      <span>{title}</span>
      <strong>{last === undefined ? "…" : textOf(last)}</strong>
      <svg
        className="chart"
        viewBox="0 0 100 40"
        preserveAspectRatio="none"
        role="img"
        aria-label={`${title} since this view was opened`}
      >
        {values.length > 1 && <polygon points={`0,40 ${points} 100,40`} />}
        <polyline points={points} />
      </svg>
      <small>Of {textOf(limit)}, for up to two minutes since this view was opened</small>
    </div>
  );
}
