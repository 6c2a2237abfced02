import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code, type ServiceImpl } from "@connectrpc/connect";
import { noteChunk } from "../core/bulk-heap.js";
import { CHUNK_BYTES } from "../core/chunks.js";
import { BaristaError, invalid } from "../core/errors.js";
import type { WriteFileRequestSchema as GuestFrameSchema } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import {
  ErrorReason,
  type NodeAgent,
  type WriteFileRequest,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Reach } from "./guest-access.js";
import { fieldsOf, validTime } from "./guest-replies.js";
import { clientIsWaiting } from "./server.js";
import { askGuest, streamFromGuest, Transfer } from "./transfer.js";

type FileCalls = Pick<ServiceImpl<typeof NodeAgent>, "readFile" | "writeFile" | "statPath">;

/** Passes file calls on to a guest, a chunk at a time, and checks each of its replies. */
export function fileCalls(reach: Reach): FileCalls {
  return {
    async *readFile({ instanceId, path, offset, limit, allowStopped }, { signal }) {
      const channel = await reach(instanceId, "read a file of", signal, { allowStopped });
      yield* streamFromGuest(channel, signal, async function* (guest, options) {
        let sentBytes = 0n;
        for await (const { data, eof } of guest.readFile({ path, offset, limit }, options)) {
          noteChunk(data);
          sentBytes += BigInt(data.length);
          if (limit > 0n && sentBytes > limit) throw new Error("it sent more than was asked for");
          if (data.length > 0) yield { data };
          else if (!eof) throw new Error("it sent an empty chunk");
          if (eof) return yield { eof };
        }
        throw new Error("its stream ended before the file did");
      });
    },
    writeFile(frames, context) {
      const transfer = new Transfer(context.signal);
      const isWhole = () => clientIsWaiting(context);
      return writeFile(reach, frames, isWhole, transfer).finally(() => transfer.end());
    },
    async statPath({ instanceId, path, allowStopped }, { signal }) {
      const channel = await reach(instanceId, "look at a path in", signal, { allowStopped });
      const stat = await askGuest(channel, signal, (guest, options) =>
        guest.statPath({ path }, options),
      );
      return {
        ...fieldsOf(stat),
        mode: stat.mode & 0o7777,
        modifiedAt: validTime(stat.modifiedAt),
      };
    },
  };
}

async function writeFile(
  reach: Reach,
  frames: AsyncIterable<WriteFileRequest>,
  isWhole: () => Promise<boolean>,
  transfer: Transfer,
): Promise<{ bytesWritten: bigint }> {
  const input = frames[Symbol.asyncIterator]();
  const nextFrame = async (): Promise<WriteFileRequest["frame"] | undefined> =>
    (await transfer.fromClient(input.next())).value?.frame;
  const first = await nextFrame();
  if (first?.case !== "open") throw invalid("The first frame of an upload must be `open`.");
  const { instanceId, path, mode, user, attributes, endsWithCommit } = first.value;
  // The instance may be busy with a capture, which is not the guest's silence.
  transfer.stopWaiting();
  const channel = await reach(instanceId, "write a file to", transfer.signal);
  let sentBytes = 0n;
  let committed = false;

  async function* toGuest(): AsyncGenerator<MessageInitShape<typeof GuestFrameSchema>> {
    yield { frame: { case: "open", value: { path, mode, user, attributes } } };
    let frame = await nextFrame();
    for (; frame && frame.case !== "commit"; frame = await nextFrame()) {
      if (frame.case !== "chunk") {
        return transfer.giveUp(invalid("After its one `open` frame, an upload takes only chunks."));
      }
      noteChunk(frame.value);
      // A client's chunks may be larger than a guest accepts.
      for (let at = 0; at < frame.value.length; at += CHUNK_BYTES) {
        yield { frame: { case: "chunk", value: frame.value.subarray(at, at + CHUNK_BYTES) } };
      }
      sentBytes += BigInt(frame.value.length);
    }
    const isComplete = frame || (!endsWithCommit && (await transfer.fromClient(isWhole())));
    if (!isComplete) transfer.giveUp(incompleteUpload());
    committed = true;
    yield { frame: { case: "commit", value: {} } };
  }

  return transfer.run(channel, async (guest, options) => {
    const { bytesWritten } = await guest.writeFile(toGuest(), options);
    if (committed && bytesWritten === sentBytes) return { bytesWritten };
    throw new Error(`it reported ${bytesWritten} bytes, which is not the whole upload`);
  });
}

function incompleteUpload(): BaristaError {
  const message = "The upload is incomplete, and the file is unchanged. Send it again.";
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.Aborted });
}
