import { readFileSync, statSync } from "node:fs";
import { invalid, messageOf } from "../../core/errors.js";
import type { GetUserRequest } from "../../gen/barista/guest/v1alpha1/folders_pb.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { orNothing } from "../errors.js";

const MAX_ID = 2 ** 31 - 1;
const MAX_DATABASE_BYTES = 16 << 20;

export interface User {
  uid: number;
  gid: number;
  /** The primary group, then the supplementary ones. */
  groups: number[];
  home: string;
}

/** Looks up USER or USER:GROUP in the image as it is now, since a command may have added users. */
export function lookUpUser(spec: string): User {
  return resolveUser(spec, readDatabase("/etc/passwd"), readDatabase("/etc/group"));
}

export function getUser(instance: Bootstrap, { user: asked, fallback }: GetUserRequest) {
  const names = namesIn("/etc/passwd");
  const user =
    asked || instance.user || ([...names.values()].includes(fallback) ? fallback : "root");
  try {
    const { uid, home } = lookUpUser(user);
    const hasHome = home.startsWith("/") && orNothing(() => statSync(home))?.isDirectory();
    return { user, name: names.get(uid) ?? String(uid), home: hasHome ? home : "/" };
  } catch (error) {
    throw invalid(`Cannot act as "${user}": ${messageOf(error)}.`);
  }
}

/** The first name that /etc/passwd or /etc/group has for each number. */
export function namesIn(database: string): Map<number, string | undefined> {
  const text = orNothing(() => readDatabase(database)) ?? "";
  const lines = [...text.matchAll(/^([^#:\n]{1,255}):[^:\n]*:(\d+):/gm)];
  return new Map(lines.reverse().map(([, name, id]) => [Number(id), name]));
}

/**
 * Follows Docker: a number needs no entry, a user without one is in group 0, and naming a group
 * leaves out the supplementary ones.
 */
export function resolveUser(spec: string, passwd: string, group: string): User {
  const [userPart, groupPart] = spec.split(":");
  const account = find(entriesOf(passwd), userPart || "0", "user", "/etc/passwd");
  const [name, , , primary, , home] = account.fields;
  const allGroups = entriesOf(group);
  const gid = groupPart
    ? find(allGroups, groupPart, "group", "/etc/group").id
    : (idOf(primary) ?? 0);
  const memberships = allGroups
    .filter(({ fields }) => !groupPart && name && fields[3]?.split(",").includes(name))
    .map(({ id }) => id);
  return { uid: account.id, gid, groups: [...new Set([gid, ...memberships])], home: home || "/" };
}

interface Entry {
  id: number;
  fields: string[];
}

function find(entries: Entry[], wanted: string, kind: string, file: string): Entry {
  const id = idOf(wanted);
  if (id !== undefined) return entries.find((entry) => entry.id === id) ?? { id, fields: [] };
  // An image with no accounts at all still has a root.
  const entry = [...entries, { id: 0, fields: ["root"] }].find((it) => it.fields[0] === wanted);
  if (entry) return entry;
  throw new Error(
    `the image's ${file} has no ${kind} "${wanted}". Name one that it has, or give a number up to ${MAX_ID}`,
  );
}

function entriesOf(database: string): Entry[] {
  return database.split("\n").flatMap((line) => {
    const fields = line.trim().split(":");
    const id = idOf(fields[2]);
    return id === undefined || fields[0]?.startsWith("#") ? [] : { id, fields };
  });
}

function idOf(text = ""): number | undefined {
  return /^\d+$/.test(text) && Number(text) <= MAX_ID ? Number(text) : undefined;
}

/** A pipe or a device in the file's place would hang the agent, so it counts as empty. */
function readDatabase(path: string): string {
  const stat = statSync(path, { throwIfNoEntry: false });
  return stat?.isFile() && stat.size <= MAX_DATABASE_BYTES ? readFileSync(path, "utf8") : "";
}
