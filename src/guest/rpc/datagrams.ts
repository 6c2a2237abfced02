// After a restore the agent's code must be paged in, and a datagram needs far less of it than gRPC. For
// the same reason this calls the C library directly, with buffers that were made beforehand.
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { SHORT_REQUEST } from "../../core/short-duties.js";
import {
  type Bootstrap,
  RestoreDutiesDatagramSchema,
  RestoreDutiesResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { libc, O_CLOEXEC, type PollHandle, poll } from "../kernel/libc.js";
import { prepareShortDuties, runRestoreDuties } from "../kernel/restore-duties.js";
import { isToken, isTokenAt } from "./token.js";

const AF_INET = 2;
const SOCK_DGRAM = 2;
const MSG_DONTWAIT = 0x40;
const ADDRESS_BYTES = 16;
const MAX_DATAGRAM_BYTES = 2048;

/** A watch ends when its handle is collected. */
const watches: PollHandle[] = [];

/** Does the restore duties for each datagram that has the token. */
export function serveDatagrams(instance: Bootstrap): void {
  const socket = listenOn(instance.port);
  const datagram = new Uint8Array(MAX_DATAGRAM_BYTES);
  const sender = new Uint8Array(ADDRESS_BYTES);
  const senderBytes = Uint32Array.of(ADDRESS_BYTES);
  const runShortDuties = prepareShortDuties(instance, datagram);
  const { mark, lengthAt, timeAt, tokenAt } = SHORT_REQUEST;

  function answerShortForm(bytes: number): Uint8Array | undefined {
    const end = timeAt + (datagram[lengthAt] ?? 0);
    const isAllowed =
      datagram[0] === mark && end <= bytes && isTokenAt(datagram, tokenAt, end, instance);
    return isAllowed ? runShortDuties() : undefined;
  }

  function answerInFull(bytes: number): Uint8Array | undefined {
    const { token, request } = fromBinary(RestoreDutiesDatagramSchema, datagram.subarray(0, bytes));
    if (!request || !isToken(token, instance)) return undefined;
    return toBinary(RestoreDutiesResponseSchema, runRestoreDuties(instance, request));
  }

  function answerNext(): void {
    try {
      const bytes = libc.recvfrom(
        socket,
        datagram,
        MAX_DATAGRAM_BYTES,
        MSG_DONTWAIT,
        sender,
        senderBytes,
      );
      const answer = answerShortForm(bytes) ?? answerInFull(bytes);
      if (answer) libc.sendto(socket, answer, answer.length, MSG_DONTWAIT, sender, ADDRESS_BYTES);
    } catch {
      // With no answer the node asks again by gRPC, and learns the cause there.
    }
  }

  watches.push(poll(socket, { readable: true }, answerNext));
}

function listenOn(port: number): number {
  const address = Buffer.alloc(ADDRESS_BYTES);
  address.writeUInt16LE(AF_INET, 0);
  address.writeUInt16BE(port, 2);
  const socket = libc.socket(AF_INET, SOCK_DGRAM | O_CLOEXEC, 0);
  libc.bind(socket, address, ADDRESS_BYTES);
  return socket;
}
