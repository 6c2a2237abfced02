import { randomBytes } from "node:crypto";
import { z } from "zod";
import { ApiError, badRequest, notFound } from "./route.js";

export type Tags = Record<string, string>;

const SIZE = /^(\d+) ?([KMGT]?)B?$/i;

export const nameSchema = z
  .string()
  .max(63)
  .regex(/^[a-z0-9]([a-z0-9-]*[a-z0-9])?$/);

export const tagsSchema = z
  .record(z.string().regex(/^[\w .:/=+@-]{1,128}$/), z.string().regex(/^[\w .:/=+@-]{0,256}$/))
  .refine((tags) => Object.keys(tags).length <= 50, "more than 50 tags");

export const sizeSchema = z.string().regex(SIZE);

/** Unknown fields are dropped without a word, as by the real server. */
export function parse<T>(schema: z.ZodType<T>, value: unknown): T {
  if (value === undefined) throw badRequest("cannot decode the body: EOF");
  const result = schema.safeParse(value);
  if (!result.success) throw badRequest(z.prettifyError(result.error));
  return result.data;
}

/** hypeman's units are powers of 1024, though it writes them as MB and GB. */
export function bytesOf(size: string): number {
  const [, count, unit = ""] = SIZE.exec(size) ?? [];
  return Number(count) * 1024 ** ["", "K", "M", "G", "T"].indexOf(unit.toUpperCase());
}

/** Only `tags[key]=value` counts. Any other spelling is ignored, and so matches everything. */
export function tagsIn(query: URLSearchParams): Tags {
  return Object.fromEntries(
    [...query].flatMap(([name, value]) => {
      const key = /^tags\[(.*)\]$/.exec(name)?.[1];
      return key === undefined ? [] : [[key, value]];
    }),
  );
}

/** Applies a list's tag filter, and its filters on these fields. */
export function filtered<T extends { tags?: Tags }>(
  all: T[],
  query: URLSearchParams,
  fields: (keyof T & string)[] = [],
): T[] {
  const wanted = Object.entries(tagsIn(query));
  return all.filter(
    (one) =>
      wanted.every(([key, value]) => one.tags?.[key] === value) &&
      fields.every((field) => !query.has(field) || query.get(field) === one[field]),
  );
}

/** Finds by id, else by name, else by the start of an id. */
export function lookUp<T extends { id: string; name: string }>(
  what: string,
  all: T[],
  key: string,
  ambiguous = new ApiError(409, "ambiguous", `more than one ${what} matches`),
): T {
  const [found, another] =
    [
      all.filter(({ id }) => id === key),
      all.filter(({ name }) => name === key),
      all.filter(({ id }) => id.startsWith(key)),
    ].find((matches) => matches.length > 0) ?? [];
  if (!found) throw notFound(what);
  if (another) throw ambiguous;
  return found;
}

/** It has the shape of a CUID2. */
export const newId = () => `h${randomBytes(12).toString("hex").slice(1)}`;

export const now = () => new Date().toISOString();
