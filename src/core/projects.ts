/** What an administrator makes belongs to this project, unless they name another. */
export const DEFAULT_PROJECT = "default";

/** An administrator names the project to act in with this header. */
export const PROJECT_HEADER = "barista-project";

/** Some of E2B's SDKs take no key but one of this prefix and hex digits. */
export const KEY_PREFIX = "e2b_";

/** Has the operations on the whole node, whose results name every project's things. No key can be for it. */
export const NO_PROJECT = "-";

/** With this header a caller gives up all that a key without grants could not do. */
export const CONFINED_HEADER = "barista-confined";

/** What an instance's tokens are derived from. A client chooses the id, and may choose another project's. */
export function tokenSubject(instanceId: string, project: string): string {
  return project === DEFAULT_PROJECT ? instanceId : `${project}/${instanceId}`;
}
