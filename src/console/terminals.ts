// Turns the two-way stream of a command into calls that a browser can make.
import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Connection } from "../client/connection.js";
import { isTerminalId, newTerminalId } from "../core/console-terminals.js";
import { notFound } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { Wakeup } from "../core/wakeup.js";
import type {
  OpenTerminalRequest,
  WatchTerminalRequest,
} from "../gen/barista/console/v1/console_pb.js";
import type { ExecFrame, ExecFrameSchema } from "../gen/barista/node/v1alpha1/processes_pb.js";

/** The guest keeps what is not confirmed, so this much is there for the next page. */
const SCROLLBACK_BYTES = 1n << 20n;
const CONFIRM_EVERY_BYTES = 128n << 10n;
/** The command goes on soon after its page is closed. */
const PATIENCE_MS = 1000;

type Frame = MessageInitShape<typeof ExecFrameSchema>;

export async function openTerminal(
  connection: Connection,
  { instanceId, cmd, size }: OpenTerminalRequest,
  signal: AbortSignal,
) {
  const processId = newTerminalId();
  const attached = new Wakeup();
  const isAttached = attached.wait();
  async function* frames(): AsyncGenerator<Frame> {
    const value = {
      instanceId,
      cmd,
      processId,
      clientId: processId,
      pty: true,
      termSize: size,
      patienceMs: PATIENCE_MS,
      env: { TERM: "xterm-256color" },
    };
    yield { frame: { case: "start", value } };
    await isAttached;
    yield { frame: { case: "detach", value: true } };
  }
  for await (const _ of connection.stream(signal, (call) => connection.rpc.exec(frames(), call)))
    attached.wake();
  return { processId };
}

export async function* watchTerminal(
  connection: Connection,
  request: WatchTerminalRequest,
  signal: AbortSignal,
): AsyncGenerator<ExecFrame> {
  const { instanceId, processId, outputOffset } = request;
  if (!isTerminalId(processId)) throw notFound("The console has not opened this terminal.");
  const changed = new Wakeup();
  let [offset, isOver] = [outputOffset, false];
  async function* frames(): AsyncGenerator<Frame> {
    yield {
      frame: {
        case: "attach",
        value: { instanceId, processId, outputOffset, clientId: newId(), letsSleep: true },
      },
    };
    for (let confirmed = 0n; !isOver; ) {
      if (offset - SCROLLBACK_BYTES < confirmed + CONFIRM_EVERY_BYTES) await changed.wait();
      else {
        confirmed = offset - SCROLLBACK_BYTES;
        yield { frame: { case: "outputTaken", value: confirmed } };
      }
    }
  }
  try {
    for await (const reply of connection.stream(signal, (call) =>
      connection.rpc.exec(frames(), call),
    )) {
      const { frame } = reply;
      if (frame.case === "attached") offset = frame.value.outputOffset;
      if (frame.case === "stdout" || frame.case === "stderr") offset += BigInt(frame.value.length);
      yield reply;
      if (frame.case === "exit") return;
      changed.wake();
    }
  } finally {
    isOver = true;
    changed.wake();
  }
}
