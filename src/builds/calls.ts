import type { BuildCalls } from "../api/node-service.js";
import type { Connection } from "../client/connection.js";
import { madeImageRef } from "../core/image-source.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { Build } from "./build.js";
import { type BuildNeeds, Workshop } from "./workshop.js";

export type { BuildNeeds };

/** A build runs its steps by calls of its own, as its caller, so it can do nothing that they could not. */
export function buildCalls(
  needs: BuildNeeds,
  { project }: Caller,
  connection: Connection,
): BuildCalls {
  const workshop = (signal: AbortSignal) => new Workshop(needs, project, connection, signal);
  return {
    async uploadFiles(frames, { signal }) {
      async function* chunks() {
        for await (const { chunk } of frames) yield chunk;
      }
      return madeImageRef("files", (await workshop(signal).storeFiles(chunks())).digest);
    },

    async *buildImage(request, { signal }) {
      for await (const event of new Build(request, workshop(signal)).run()) yield { event };
    },
  };
}
