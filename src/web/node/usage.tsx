import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { sizeText } from "../../core/texts.js";
import { useQuery } from "../queries.js";
import { go, useAddress, withParameters } from "../router.js";
import { rpc } from "../session.js";
import { mibText } from "../texts.js";
import { Figure, Loaded, Page, Table } from "../ui/parts.js";

const DAY_MS = 86_400_000;
const PERIODS = [7, 30, 90];
const QUOTAS = [
  { label: "Instances", of: "instances", textOf: (count: number) => count.toLocaleString() },
  { label: "Memory", of: "memMib", textOf: mibText },
  { label: "Disk", of: "diskMib", textOf: mibText },
] as const;

export function Usage() {
  const asked = Number(useAddress().searchParams.get("days"));
  const days = PERIODS.includes(asked) ? asked : 30;
  const usage = useQuery(`${days}`, (call) =>
    rpc.getUsage({ since: timestampFromMs(Date.now() - days * DAY_MS) }, call),
  );
  const period = (
    <select
      aria-label="Period"
      value={days}
      onChange={({ target }) => go(withParameters({ days: target.value }))}
    >
      {PERIODS.map((it) => (
        <option key={it} value={it}>
          The last {it} days
        </option>
      ))}
    </select>
  );
  return (
    <Page title="Usage" actions={period}>
      <Loaded query={useQuery("project", (call) => rpc.getProject({}, call))}>
        {({ name, quota, taken }) => (
          <div className="figures">
            {QUOTAS.map(({ label, of, textOf }) => {
              const [used, limit] = [Number(taken?.[of] ?? 0), quota?.[of]];
              return (
                <Figure
                  key={of}
                  label={`${label} of ${name}`}
                  value={textOf(used)}
                  share={limit === undefined ? undefined : used / (Number(limit) || 1)}
                  note={limit === undefined ? "No quota" : `The quota is ${textOf(Number(limit))}.`}
                />
              );
            })}
          </div>
        )}
      </Loaded>
      <Loaded query={usage}>
        {({ rows }) => (
          <Table
            rows={rows}
            keyOf={(it) => it.project}
            empty="Nothing was used in this period."
            columns={{
              Project: (it) => it.project,
              Processor: (it) => `${Math.round(it.cpuSeconds).toLocaleString()} s`,
              Memory: (it) => `${(it.memoryMibHours / 1024).toFixed(2)} GiB-hours`,
              Disks: (it) => sizeText(it.diskBytes),
              Snapshots: (it) => sizeText(it.snapshotBytes),
              Images: (it) => sizeText(it.imageBytes),
            }}
          />
        )}
      </Loaded>
    </Page>
  );
}
