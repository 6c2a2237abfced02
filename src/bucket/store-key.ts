// Encrypts what leaves the node. A name is authenticated with its content, so nothing can take another's place.
import { createCipheriv, createDecipheriv, createHmac, hkdfSync, randomBytes } from "node:crypto";

const FORMAT = 1;
const CIPHER = "aes-256-gcm";
/** Each message has a key of its own, since a fleet writes more of them than one key's nonces allow. */
const SALT_BYTES = 24;
const NONCE = Buffer.alloc(12);
const TAG_BYTES = 16;

export class StoreKey {
  readonly #sealing: Buffer;
  readonly #naming: Buffer;

  constructor(text: string) {
    const derive = (purpose: string) => Buffer.from(hkdfSync("sha256", text, "", purpose, 32));
    this.#sealing = derive("barista store sealing");
    this.#naming = derive("barista store naming");
  }

  /** Stands for the content, and tells nothing of it to anyone without the key. */
  nameOf(content: string | Uint8Array): string {
    return createHmac("sha256", this.#naming).update(content).digest("hex").slice(0, 40);
  }

  seal(name: string, plain: Uint8Array): Buffer {
    const salt = randomBytes(SALT_BYTES);
    const cipher = createCipheriv(CIPHER, this.#keyFor(salt), NONCE).setAAD(Buffer.from(name));
    return Buffer.concat([
      Buffer.of(FORMAT),
      salt,
      cipher.update(plain),
      cipher.final(),
      cipher.getAuthTag(),
    ]);
  }

  open(name: string, sealed: Uint8Array): Buffer {
    if (sealed[0] !== FORMAT)
      throw new Error(`${name} is damaged, or was written by a newer Barista.`);
    try {
      const key = this.#keyFor(sealed.subarray(1, 1 + SALT_BYTES));
      const decipher = createDecipheriv(CIPHER, key, NONCE, { authTagLength: TAG_BYTES });
      decipher.setAAD(Buffer.from(name)).setAuthTag(sealed.subarray(-TAG_BYTES));
      const plain = decipher.update(sealed.subarray(1 + SALT_BYTES, -TAG_BYTES));
      decipher.final();
      return plain;
    } catch {
      throw new Error(`${name} is damaged, or was written under another store key.`);
    }
  }

  #keyFor(salt: Uint8Array): Buffer {
    return createHmac("sha256", this.#sealing).update(salt).digest();
  }
}
