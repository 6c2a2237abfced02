import { timingSafeEqual } from "node:crypto";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";

export function isToken(text: string, { token }: Bootstrap): boolean {
  const [given, wanted] = [Buffer.from(text), Buffer.from(token)];
  return wanted.length > 0 && given.length === wanted.length && timingSafeEqual(given, wanted);
}
