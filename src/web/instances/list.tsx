import { useMemo, useState } from "react";
import { imageText } from "../../core/texts.js";
import type { Instance } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { instances } from "../live.js";
import { SavedMemory } from "../node/health.js";
import { go, Link, useAddress, withParameters } from "../router.js";
import { useRights } from "../session.js";
import { useStore } from "../store.js";
import {
  counted,
  idOf,
  mibText,
  nameOf,
  shortImageName,
  stateOf,
  timeText,
  wordsIn,
} from "../texts.js";
import { Button, Empty, Figure, Loaded, Page, StateBadge, Table } from "../ui/parts.js";
import { askToRun } from "./forms.js";
import { Verbs } from "./verbs.js";

const PAGE_ROWS = 50;
const STATES = ["running", "paused", "stopped", "created", "failed", "held"];

export function InstanceList() {
  const newOne = useRights().mayWrite && (
    <Button kind="primary" onClick={() => askToRun()}>
      New instance
    </Button>
  );
  return (
    <Page title="Instances" actions={newOne}>
      <Loaded query={useStore(instances)}>
        {(all) =>
          all.size > 0 ? (
            <Listing byId={all} />
          ) : (
            <Empty>
              <h2>No instances yet</h2>
              <p>
                An instance runs any OCI image, sleeps when it is idle, and wakes with its memory.
                Choose “New instance”, or run:
              </p>
              <code>barista run --name box --ttl 5m python:3.13-slim -- sleep infinity</code>
            </Empty>
          )
        }
      </Loaded>
    </Page>
  );
}

function searchedTextOf(instance: Instance): string {
  const labels = Object.entries(instance.spec?.labels ?? {}).map((pair) => pair.join("="));
  const { project, nodeId, runtime } = instance;
  return [
    idOf(instance),
    nameOf(instance),
    imageText(instance),
    project,
    nodeId,
    runtime,
    ...labels,
  ]
    .join(" ")
    .toLowerCase();
}

function Listing({ byId }: { byId: Map<string, Instance> }) {
  const { search = "", state = "", page = "" } = Object.fromEntries(useAddress().searchParams);
  const [chosen, setChosen] = useState(new Set<string>());
  const all = useMemo(() => [...byId.values()].reverse(), [byId]);
  const texts = useMemo(() => all.map(searchedTextOf), [all]);
  const words = wordsIn(search.toLowerCase());
  const found = all.filter(
    (it, n) => (!state || stateOf(it) === state) && words.every((word) => texts[n]?.includes(word)),
  );
  // What a filter hides is not acted on.
  const selected = found.filter((it) => chosen.has(idOf(it)));
  const lastPage = Math.max(1, Math.ceil(found.length / PAGE_ROWS));
  const shownPage = Math.min(Math.max(1, Math.floor(Number(page)) || 1), lastPage);
  const filter = (changes: Record<string, string>) =>
    go(withParameters({ ...changes, page: "" }), "replaceState");
  const turn = (by: number) => go(withParameters({ page: String(shownPage + by) }));
  const countOf = (wanted: string) =>
    all.filter((it) => stateOf(it) === wanted).length.toLocaleString();
  const isAll = selected.length > 0 && selected.length === found.length;

  return (
    <>
      <div className="figures">
        <Figure label="Running" value={countOf("running")} note="These use memory now." />
        <Figure label="Paused" value={countOf("paused")} note="These wake with their memory." />
        <SavedMemory />
      </div>
      <div className="toolbar">
        <input
          type="search"
          aria-label="Search"
          placeholder="Search by name, id, image or label"
          value={search}
          onChange={({ target }) => filter({ search: target.value })}
        />
        <select
          aria-label="State"
          value={state}
          onChange={({ target }) => filter({ state: target.value })}
        >
          <option value="">Any state</option>
          {STATES.map((it) => (
            <option key={it}>{it}</option>
          ))}
        </select>
      </div>
      <div className="toolbar selection">
        <label>
          <input
            type="checkbox"
            checked={isAll}
            onChange={() => setChosen(new Set(isAll ? [] : found.map(idOf)))}
          />
          {selected.length > 0 ? `${selected.length.toLocaleString()} selected` : "Select all"}
        </label>
        <div className="buttons">
          <Verbs instances={selected} />
        </div>
      </div>
      <Table
        rows={found.slice((shownPage - 1) * PAGE_ROWS, shownPage * PAGE_ROWS)}
        keyOf={idOf}
        empty="No instance matches. Change the search or the state."
        columns={{
          Select: (it) => (
            <input
              type="checkbox"
              aria-label={`Select ${nameOf(it)}`}
              checked={chosen.has(idOf(it))}
              onChange={() => setChosen(chosen.symmetricDifference(new Set([idOf(it)])))}
            />
          ),
          Name: (it) => <Link href={`/instances/${idOf(it)}`}>{nameOf(it)}</Link>,
          State: (it) => <StateBadge instance={it} />,
          Image: (it) => shortImageName(imageText(it)),
          ...(all.some(({ project }) => project !== all[0]?.project) && {
            Project: (it: Instance) => it.project,
          }),
          Memory: (it) => mibText(it.resources?.memMib),
          Created: (it) => timeText(it.createdAt),
        }}
      />
      <div className="toolbar">
        <small role="status">
          {counted(found.length, "instance")}
          {lastPage > 1 && `, page ${shownPage} of ${lastPage}`}
        </small>
        {lastPage > 1 && (
          <div className="buttons">
            <Button disabled={shownPage === 1} onClick={() => turn(-1)}>
              Previous
            </Button>
            <Button disabled={shownPage === lastPage} onClick={() => turn(1)}>
              Next
            </Button>
          </div>
        )}
      </div>
    </>
  );
}
