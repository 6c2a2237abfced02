// After a restore the agent's code must be paged in, and a datagram needs far less of it than gRPC.
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import {
  type Bootstrap,
  RestoreDutiesDatagramSchema,
  RestoreDutiesResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { runRestoreDuties } from "../kernel/restore-duties.js";
import { isToken } from "./token.js";

/** Does the restore duties for each datagram that has the token. Resolves once it listens. */
export async function serveDatagrams(instance: Bootstrap): Promise<void> {
  const socket = createSocket("udp4");
  socket.on("message", (bytes, { port, address }) => {
    try {
      const { token, request } = fromBinary(RestoreDutiesDatagramSchema, bytes);
      if (!request || !isToken(token, instance)) return;
      const report = runRestoreDuties(instance, request);
      socket.send(toBinary(RestoreDutiesResponseSchema, report), port, address);
    } catch {
      // With no answer the node asks again by gRPC, and learns the cause there.
    }
  });
  await once(socket.bind(instance.port), "listening");
  socket.on("error", () => {});
}
