import { timingSafeEqual } from "node:crypto";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";

export function isToken(text: string, { token }: Bootstrap): boolean {
  const [given, wanted] = [Buffer.from(text), Buffer.from(token)];
  return wanted.length > 0 && given.length === wanted.length && timingSafeEqual(given, wanted);
}

/** Likewise for some of these bytes, with none of Node's own code. It too takes the same time for any guess. */
export function isTokenAt(
  bytes: Uint8Array,
  start: number,
  end: number,
  { token }: Bootstrap,
): boolean {
  let difference = (end - start) ^ token.length;
  for (let n = 0; n < token.length; n++)
    difference |= (bytes[start + n] ?? 0) ^ token.charCodeAt(n);
  return token.length > 0 && difference === 0;
}
