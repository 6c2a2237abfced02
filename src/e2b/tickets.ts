import { createCipheriv, createDecipheriv, createHmac, randomBytes } from "node:crypto";

const CIPHER = "aes-256-gcm";
const NONCE_BYTES = 12;
const TAG_BYTES = 16;

/** Lets its bearer do one thing with an API key's rights. */
export interface Ticket {
  key: string;
  /** The start of the paths that it opens. */
  path: string;
  /** What the thing was when the ticket was made, or when the ticket expires. */
  stamp: number;
}

/** The SDKs send no API key to a volume's content or to an upload. A ticket holds the key, so it ends with that. */
export class Tickets {
  readonly #key: Buffer;

  constructor(secret: string) {
    this.#key = createHmac("sha256", secret).update("tickets 1").digest();
  }

  seal(ticket: Ticket): string {
    const nonce = randomBytes(NONCE_BYTES);
    const cipher = createCipheriv(CIPHER, this.#key, nonce);
    const sealed = [cipher.update(JSON.stringify(ticket)), cipher.final()];
    return Buffer.concat([nonce, cipher.getAuthTag(), ...sealed]).toString("base64url");
  }

  open(text: string): Ticket | undefined {
    const bytes = Buffer.from(text, "base64url");
    try {
      const decipher = createDecipheriv(CIPHER, this.#key, bytes.subarray(0, NONCE_BYTES), {
        authTagLength: TAG_BYTES,
      });
      decipher.setAuthTag(bytes.subarray(NONCE_BYTES, NONCE_BYTES + TAG_BYTES));
      return JSON.parse(
        `${Buffer.concat([decipher.update(bytes.subarray(NONCE_BYTES + TAG_BYTES)), decipher.final()])}`,
      );
    } catch {
      return undefined;
    }
  }
}
