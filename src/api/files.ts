import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Timestamp } from "@bufbuild/protobuf/wkt";
import { Code, type ServiceImpl } from "@connectrpc/connect";
import type { GuestChannel } from "../channel/guest-channel.js";
import { BaristaError, invalid } from "../core/errors.js";
import type { WriteFileRequestSchema as GuestFrameSchema } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import {
  ErrorReason,
  type FileChunkSchema,
  type NodeAgent,
  type ReadFileRequest,
  type StatPathRequest,
  type WriteFileRequest,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { clientIsWaiting } from "./server.js";
import { Transfer } from "./transfer.js";

/** A client's chunks may be larger than a guest accepts. */
const GUEST_CHUNK_BYTES = 256 << 10;
/** The years 1 to 9999, outside which a Timestamp is invalid. */
const TIMESTAMP_SECONDS = { min: -62_135_596_800n, max: 253_402_300_799n };

type Reach = (idOrName: string, action: string, signal: AbortSignal) => GuestChannel;
type FileCalls = Pick<ServiceImpl<typeof NodeAgent>, "readFile" | "writeFile" | "statPath">;

/** Passes file calls on to a guest, a chunk at a time, and checks each of its replies. */
export function fileCalls(reach: Reach): FileCalls {
  return {
    readFile: (request, { signal }) => readFile(reach, request, new Transfer(signal)),
    writeFile(frames, context) {
      const transfer = new Transfer(context.signal);
      const isWhole = () => clientIsWaiting(context);
      return writeFile(reach, frames, isWhole, transfer).finally(() => transfer.end());
    },
    statPath(request, { signal }) {
      const transfer = new Transfer(signal);
      return statPath(reach, request, transfer).finally(() => transfer.end());
    },
  };
}

async function* readFile(
  reach: Reach,
  { instanceId, path, offset, limit }: ReadFileRequest,
  transfer: Transfer,
): AsyncGenerator<MessageInitShape<typeof FileChunkSchema>> {
  const { signal } = transfer;
  const channel = reach(instanceId, "read a file of", signal);
  let sentBytes = 0n;
  try {
    transfer.waitForGuest();
    const chunks = channel.client.readFile({ path, offset, limit }, { signal });
    for await (const { data, eof } of chunks) {
      // A client may read as slowly as it likes.
      transfer.stopWaiting();
      sentBytes += BigInt(data.length);
      if (limit > 0n && sentBytes > limit) throw new Error("it sent more than was asked for");
      if (data.length > 0) yield { data };
      else if (!eof) throw new Error("it sent an empty chunk");
      if (eof) return yield { eof };
      transfer.waitForGuest();
    }
    throw new Error("its stream ended before the file did");
  } catch (error) {
    throw transfer.failure(channel, error);
  } finally {
    transfer.end();
  }
}

async function writeFile(
  reach: Reach,
  frames: AsyncIterable<WriteFileRequest>,
  isWhole: () => Promise<boolean>,
  transfer: Transfer,
): Promise<{ bytesWritten: bigint }> {
  const { signal } = transfer;
  const input = frames[Symbol.asyncIterator]();
  const nextFrame = async (): Promise<WriteFileRequest["frame"] | undefined> =>
    (await transfer.fromClient(input.next())).value?.frame;
  const first = await nextFrame();
  if (first?.case !== "open") throw invalid("The first frame of an upload must be `open`.");
  const { instanceId, path, mode } = first.value;
  const channel = reach(instanceId, "write a file to", signal);
  let sentBytes = 0n;
  let committed = false;

  async function* toGuest(): AsyncGenerator<MessageInitShape<typeof GuestFrameSchema>> {
    yield { frame: { case: "open", value: { path, mode } } };
    for (let frame = await nextFrame(); frame; frame = await nextFrame()) {
      if (frame.case !== "chunk") {
        return transfer.giveUp(invalid("After its one `open` frame, an upload takes only chunks."));
      }
      for (let at = 0; at < frame.value.length; at += GUEST_CHUNK_BYTES) {
        yield { frame: { case: "chunk", value: frame.value.subarray(at, at + GUEST_CHUNK_BYTES) } };
      }
      sentBytes += BigInt(frame.value.length);
    }
    if (!(await transfer.fromClient(isWhole()))) transfer.giveUp(brokenOff());
    committed = true;
    yield { frame: { case: "commit", value: {} } };
  }

  try {
    const { bytesWritten } = await channel.client.writeFile(toGuest(), { signal });
    if (committed && bytesWritten === sentBytes) return { bytesWritten };
    throw new Error(`it reported ${bytesWritten} bytes, which is not the whole upload`);
  } catch (error) {
    throw transfer.failure(channel, error);
  }
}

async function statPath(reach: Reach, { instanceId, path }: StatPathRequest, transfer: Transfer) {
  const { signal } = transfer;
  const channel = reach(instanceId, "look at a path in", signal);
  transfer.waitForGuest();
  const { exists, isDir, sizeBytes, mode, modifiedAt } = await channel.client
    .statPath({ path }, { signal })
    .catch((error) => Promise.reject(transfer.failure(channel, error)));
  return { exists, isDir, sizeBytes, mode: mode & 0o7777, modifiedAt: ifValid(modifiedAt) };
}

function ifValid(time: Timestamp | undefined) {
  if (!time) return undefined;
  const { seconds, nanos } = time;
  const { min, max } = TIMESTAMP_SECONDS;
  const isValid = seconds >= min && seconds <= max && nanos >= 0 && nanos < 1e9;
  return isValid ? { seconds, nanos } : undefined;
}

function brokenOff(): BaristaError {
  const message = "The upload is incomplete, and the file is unchanged. Send it again.";
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.Aborted });
}
