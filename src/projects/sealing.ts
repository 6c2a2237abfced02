// Encrypts secrets' values. What a value is for is authenticated with it, so that whoever can edit the
// journal cannot have it sent to another host.
import { createCipheriv, createDecipheriv, hkdfSync, randomBytes } from "node:crypto";
import type { Secret } from "../gen/barista/node/v1alpha1/network_pb.js";

const FORMAT = 1;
const CIPHER = "aes-256-gcm";
const [NONCE_AT, TAG_AT, TEXT_AT] = [1, 13, 29];

const purposeOf = ({ project, name, domains }: Secret) =>
  Buffer.from(JSON.stringify([project, name, domains]));
const keyFrom = (text: string) => Buffer.from(hkdfSync("sha256", text, "", "barista secrets", 32));

export function seal(key: string, secret: Secret, value: string): Buffer {
  const nonce = randomBytes(TAG_AT - NONCE_AT);
  const cipher = createCipheriv(CIPHER, keyFrom(key), nonce).setAAD(purposeOf(secret));
  const text = Buffer.concat([cipher.update(value), cipher.final()]);
  return Buffer.concat([Buffer.of(FORMAT), nonce, cipher.getAuthTag(), text]);
}

/** It gives nothing if the key is another, or anything was changed. */
export function unseal(key: string, secret: Secret, sealed: Uint8Array): string | undefined {
  if (sealed[0] !== FORMAT || sealed.length < TEXT_AT) return undefined;
  const decipher = createDecipheriv(CIPHER, keyFrom(key), sealed.subarray(NONCE_AT, TAG_AT));
  decipher.setAAD(purposeOf(secret)).setAuthTag(sealed.subarray(TAG_AT, TEXT_AT));
  try {
    return Buffer.concat([decipher.update(sealed.subarray(TEXT_AT)), decipher.final()]).toString();
  } catch {
    return undefined;
  }
}
