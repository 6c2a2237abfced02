import type { ComponentType } from "react";
import { type Instance, InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { instances } from "../live.js";
import { useQuery } from "../queries.js";
import { Link } from "../router.js";
import { rpc, useRights } from "../session.js";
import { useStore } from "../store.js";
import { idOf, nameOf } from "../texts.js";
import { Button, Empty, Loaded, Page, StateBadge } from "../ui/parts.js";
import { Commands, Connections, Logs } from "./activity.js";
import { Files } from "./files.js";
import { askToChange } from "./forms.js";
import { Overview } from "./overview.js";
import { TerminalTab } from "./terminal.js";
import { Timeline } from "./timeline.js";
import { Tree } from "./tree.js";
import { Verbs } from "./verbs.js";

const TABS: { path: string; title: string; View: ComponentType<{ instance: Instance }> }[] = [
  { path: "", title: "Overview", View: Overview },
  { path: "terminal", title: "Terminal", View: TerminalTab },
  { path: "logs", title: "Logs", View: Logs },
  { path: "commands", title: "Commands", View: Commands },
  { path: "files", title: "Files", View: Files },
  { path: "snapshots", title: "Snapshots", View: Tree },
  { path: "timeline", title: "Timeline", View: Timeline },
  { path: "connections", title: "Connections", View: Connections },
];

export function InstancePage({ id, tab }: { id: string; tab: string }) {
  const { mayWrite } = useRights();
  const live = useStore(instances).data?.get(id);
  // The list lacks one that is destroyed, and an address may have a name in place of the id.
  const query = useQuery(id, (call) => rpc.getInstance({ instanceId: id }, call), !live);
  const instance = live ?? query.data;
  if (!instance)
    return (
      <Page title="Instance">
        <Loaded query={query}>{() => null}</Loaded>
      </Page>
    );

  const current = TABS.find(({ path }) => path === tab);
  const actions = (
    <>
      {mayWrite && instance.state !== InstanceState.DESTROYED && (
        <Button onClick={() => askToChange(instance)}>Settings</Button>
      )}
      <Verbs instances={[instance]} />
    </>
  );
  return (
    <Page title={nameOf(instance)} badge={<StateBadge instance={instance} />} actions={actions}>
      <nav className="tabs" aria-label="Instance">
        {TABS.map((it) => (
          <Link
            key={it.path}
            href={`/instances/${idOf(instance)}/${it.path}`}
            aria-current={it === current && "page"}
          >
            {it.title}
          </Link>
        ))}
      </nav>
      {current ? <current.View instance={instance} /> : <Empty>There is no such tab.</Empty>}
    </Page>
  );
}
