import type { z } from "zod";

/** Gives `undefined` for text that is not JSON of this shape. */
export function parseJson<T>(schema: z.ZodType<T>, text: Buffer | string): T | undefined {
  try {
    return schema.parse(JSON.parse(text.toString()));
  } catch {
    return undefined;
  }
}
