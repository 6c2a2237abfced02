// What an instance has printed, has run and has reached.
import { useState } from "react";
import { isTerminalId } from "../../core/console-terminals.js";
import { isUp } from "../../core/states.js";
import { Outcome } from "../../gen/barista/node/v1alpha1/network_pb.js";
import type { Instance } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ProcessInfo } from "../../gen/barista/node/v1alpha1/processes_pb.js";
import { type Query, useQuery, useRepeated } from "../queries.js";
import { Link } from "../router.js";
import { rpc, useRights } from "../session.js";
import { idOf, timeText } from "../texts.js";
import { ask } from "../ui/actions.js";
import { Badge, Button, Empty, Loaded, Output, Table } from "../ui/parts.js";
import { NotRunning } from "./not-running.js";
import { openTerminal, terminalAddress } from "./terminal.js";

const MAX_LOG_LENGTH = 500_000;
const SIGKILL = 9;
// biome-ignore lint/suspicious/noControlCharactersInRegex: these are a terminal's colours and movements
const ESCAPES = /\x1b\[[\d;?]*[a-z]/gi;

export function Logs({ instance }: { instance: Instance }) {
  const instanceId = idOf(instance);
  const [query, setQuery] = useState<Query<string>>({});
  useRepeated(`${instanceId} ${isUp(instance.state)}`, 5000, async (signal) => {
    const decoder = new TextDecoder();
    let text = "";
    let shown: string | undefined;
    // A guest may print faster than a page can be drawn.
    const show = () => {
      if (text !== shown) setQuery({ data: text });
      shown = text;
    };
    const timer = setInterval(show, 250);
    try {
      for await (const { data } of rpc.readLogs({ instanceId, follow: true }, { signal }))
        text = (text + decoder.decode(data, { stream: true })).slice(-MAX_LOG_LENGTH);
      show();
    } catch (error) {
      if (!signal.aborted) setQuery({ error });
    } finally {
      clearInterval(timer);
    }
  });
  return (
    <Loaded query={query}>
      {(text) =>
        text ? (
          <Output label="Logs" text={text.replace(ESCAPES, "")} />
        ) : (
          <Empty>The workload has printed nothing.</Empty>
        )
      }
    </Loaded>
  );
}

export function Commands({ instance }: { instance: Instance }) {
  return isUp(instance.state) ? (
    <CommandList instanceId={idOf(instance)} />
  ) : (
    <NotRunning instance={instance} />
  );
}

function CommandList({ instanceId }: { instanceId: string }) {
  const { mayWrite } = useRights();
  const query = useQuery(instanceId, (call) => rpc.listProcesses({ instanceId }, call));
  const askToRun = () =>
    ask({
      title: "Run a command",
      fields: {
        command: {
          label: "Command",
          hint: "It goes on when you close the page.",
          isRequired: true,
        },
      },
      verb: "Run",
      run: ({ command }) => openTerminal(instanceId, command),
    });
  const askToKill = ({ processId, commandLine }: ProcessInfo) =>
    ask({
      title: "Kill this command?",
      text: `This ends ${commandLine} at once, and its unsaved work is lost.`,
      verb: "Kill",
      destroys: true,
      run: () => rpc.signalProcess({ instanceId, processId, signal: SIGKILL }),
    });
  return (
    <>
      <div className="toolbar">
        <small>The commands that run, and those that ended lately</small>
        {mayWrite && <Button onClick={askToRun}>Run a command</Button>}
      </div>
      <Loaded query={query}>
        {({ processes }) => (
          <Table
            rows={processes.toReversed()}
            keyOf={(it) => it.processId}
            empty="No command has run lately."
            columns={{
              Command: ({ processId, commandLine }) => (
                <code>
                  {isTerminalId(processId) && mayWrite ? (
                    <Link href={terminalAddress(instanceId, processId)}>{commandLine}</Link>
                  ) : (
                    commandLine
                  )}
                </code>
              ),
              State: ({ exit }) =>
                exit ? (
                  <Badge
                    tone={exit.code ? "failed" : "stopped"}
                  >{`exit ${exit.code} ${exit.killReason}`}</Badge>
                ) : (
                  <Badge tone="running" />
                ),
              Started: (it) => timeText(it.startedAt),
              Actions: (it) =>
                mayWrite &&
                !it.exit && (
                  <Button kind="danger" onClick={() => askToKill(it)}>
                    Kill
                  </Button>
                ),
            }}
          />
        )}
      </Loaded>
    </>
  );
}

export function Connections({ instance }: { instance: Instance }) {
  const instanceId = idOf(instance);
  return (
    <Loaded query={useQuery(instanceId, (call) => rpc.listConnections({ instanceId }, call))}>
      {({ destinations }) => (
        <Table
          rows={destinations}
          keyOf={(it) => [it.name, it.address, it.port, it.protocol, it.outcome, it.reason].join()}
          empty="Nothing is recorded. Connections are listed for an instance that has rules by name or secrets."
          columns={{
            Destination: ({ name, address, port }) => `${name || address}${port ? `:${port}` : ""}`,
            Protocol: (it) => it.protocol,
            Outcome: ({ outcome }) => (
              <Badge tone={outcome < Outcome.REFUSED ? "running" : "failed"}>
                {Outcome[outcome].toLowerCase()}
              </Badge>
            ),
            Reason: (it) => it.reason,
            Times: (it) => `${it.count}`,
            Last: (it) => timeText(it.lastAt),
          }}
        />
      )}
    </Loaded>
  );
}
