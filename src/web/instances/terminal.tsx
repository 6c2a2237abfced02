// The shell runs in the guest, which also keeps its output. So a page only follows it, and may come and go.
import { Code, ConnectError } from "@connectrpc/connect";
import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import { useEffect, useEffectEvent, useRef, useState } from "react";
import { isTerminalId } from "../../core/console-terminals.js";
import { isUp } from "../../core/states.js";
import { type Instance, InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { useQuery, useRepeated } from "../queries.js";
import { go, useAddress } from "../router.js";
import { consoleRpc, rpc, useRights } from "../session.js";
import { errorText, idOf, stateOf } from "../texts.js";
import { act, notify } from "../ui/actions.js";
import { Button, Empty, Loaded } from "../ui/parts.js";
import { NotRunning } from "./not-running.js";
import { resume } from "./verbs.js";

const SHELL = "command -v bash >/dev/null && exec bash; exec sh";

/** What a terminal sends by itself: answers to a program's questions, and reports of the focus and the mouse. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: each begins with an escape
const REPORT = /^\x1b(\[([IO]$|[M<]|[?>]?[\d;]*\$?[cRnty]$)|[\]P].)/s;
/** Input counts as use, so reports are sent only for this long after somebody has typed. */
const PRESENCE_MS = 60_000;
let lastTypedMs = 0;

export const terminalAddress = (instanceId: string, processId: string) =>
  `/instances/${instanceId}/terminal?${new URLSearchParams({ process: processId })}`;

export async function openTerminal(instanceId: string, command = SHELL): Promise<void> {
  lastTypedMs = Date.now();
  const request = { instanceId, cmd: ["/bin/sh", "-c", command], size: { rows: 24, cols: 100 } };
  go(terminalAddress(instanceId, (await consoleRpc.openTerminal(request)).processId));
}

export function TerminalTab({ instance }: { instance: Instance }) {
  const processId = useAddress().searchParams.get("process");
  if (!useRights().mayWrite) return <Empty>A read-only key cannot use a terminal.</Empty>;
  if (processId) return <Screen key={processId} instance={instance} processId={processId} />;
  return isUp(instance.state) ? (
    <Opening instanceId={idOf(instance)} />
  ) : (
    <NotRunning instance={instance} />
  );
}

/** Goes back to the console's last shell. Starting one is a use of the instance, and so takes a click. */
function Opening({ instanceId }: { instanceId: string }) {
  const query = useQuery(instanceId, async (call) => {
    const { processes } = await rpc.listProcesses({ instanceId }, call);
    const shell = processes.findLast(
      (it) => isTerminalId(it.processId) && !it.exit && it.commandLine.includes(SHELL),
    );
    if (shell && !call.signal.aborted)
      go(terminalAddress(instanceId, shell.processId), "replaceState");
    return true;
  });
  return (
    <Loaded query={query}>
      {() => (
        <Empty>
          <p>A terminal stays open through pauses and reloads, until you exit its shell.</p>
          <Button kind="primary" onClick={() => act(() => openTerminal(instanceId))}>
            Open a terminal
          </Button>
        </Empty>
      )}
    </Loaded>
  );
}

function Screen({ instance, processId }: { instance: Instance; processId: string }) {
  const place = { instanceId: idOf(instance), processId };
  const box = useRef<HTMLDivElement>(null);
  const [ending, setEnding] = useState("");
  const [line] = useState(() => ({
    terminal: new Terminal({
      fontFamily: "ui-monospace, Menlo, Consolas, monospace",
      fontSize: 13,
      scrollback: 10_000,
      theme: { background: "#14110f" },
      // A guest's output opens nothing.
      linkHandler: { activate() {} },
    }),
    offset: 0n,
    /** Old output may hold questions to the terminal, whose answers would now be typed into the shell. */
    isReplaying: false,
    unsent: "",
    isSending: false,
  }));
  const isRunning = isUp(instance.state);

  const send = useEffectEvent(async (keys: string) => {
    const isReport = REPORT.test(keys);
    if (!isReport) lastTypedMs = Date.now();
    const isUnwanted = line.isReplaying || !isRunning || Date.now() - lastTypedMs > PRESENCE_MS;
    if (ending || (isReport && isUnwanted)) return;
    line.unsent += keys;
    if (line.isSending) return;
    line.isSending = true;
    try {
      if (
        [InstanceState.PAUSING, InstanceState.PAUSED, InstanceState.RESUMING].includes(
          instance.state,
        )
      )
        await resume(place.instanceId);
      while (line.unsent) {
        const stdin = new TextEncoder().encode(line.unsent);
        line.unsent = "";
        // The size goes with the keys, since sending it alone would keep an unused instance awake.
        await rpc.feedProcess({
          ...place,
          stdin,
          resize: { rows: line.terminal.rows, cols: line.terminal.cols },
        });
      }
    } catch (error) {
      notify(`What you typed has not arrived: ${errorText(error)}`, "problem");
    } finally {
      Object.assign(line, { unsent: "", isSending: false });
    }
  });

  useEffect(() => {
    const { terminal } = line;
    const fit = new FitAddon();
    const sizes = new ResizeObserver(() => fit.fit());
    if (!box.current) return;
    terminal.loadAddon(fit);
    terminal.open(box.current);
    terminal.onData(send);
    // Tab belongs to the shell, so the keyboard needs another way out.
    terminal.attachCustomKeyEventHandler(({ key, shiftKey }) => !(key === "Tab" && shiftKey));
    fit.fit();
    terminal.focus();
    sizes.observe(box.current);
    return () => {
      sizes.disconnect();
      terminal.dispose();
    };
  }, [line]);

  useRepeated(`${isRunning}`, 500, async (signal) => {
    if (!isRunning || ending) return;
    try {
      const { processes } = await rpc.listProcesses(place, { signal });
      const printedBytes = processes.find((it) => it.processId === processId)?.outputBytes;
      // The instance has been rolled back.
      if (printedBytes !== undefined && printedBytes < line.offset) {
        line.terminal.reset();
        line.offset = 0n;
      }
      const oldBytes = (line.offset === 0n && printedBytes) || 0n;
      for await (const { frame } of consoleRpc.watchTerminal(
        { ...place, outputOffset: line.offset },
        { signal },
      )) {
        if (frame.case === "attached") line.offset = frame.value.outputOffset;
        if (frame.case === "exit")
          setEnding(`The command has ended with the code ${frame.value.code}.`);
        if (frame.case !== "stdout" && frame.case !== "stderr") continue;
        line.isReplaying = line.offset < oldBytes;
        line.offset += BigInt(frame.value.length);
        await new Promise<void>((resolve) => line.terminal.write(frame.value, resolve));
        line.isReplaying = false;
      }
    } catch (error) {
      if (ConnectError.from(error).code === Code.NotFound) setEnding("This terminal is gone.");
    }
  });

  // A click is input for a program that has asked for the mouse, and otherwise only a look.
  const noteMouse = () => {
    if (line.terminal.modes.mouseTrackingMode !== "none") lastTypedMs = Date.now();
  };

  const status =
    instance.state === InstanceState.PAUSED
      ? "The instance is paused. Type to wake it."
      : `The instance is ${stateOf(instance)}.`;
  return (
    <>
      <div className="toolbar">
        <small role="status">
          {ending || (isRunning ? "Shift+Tab leaves the terminal." : status)}
        </small>
        <Button disabled={!isRunning} onClick={() => act(() => openTerminal(place.instanceId))}>
          New terminal
        </Button>
      </div>
      <div className="screen">
        <div ref={box} onPointerDownCapture={noteMouse} onWheelCapture={noteMouse} />
      </div>
    </>
  );
}
