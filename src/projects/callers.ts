// Who can call a node, besides the holders of keys.
import { create } from "@bufbuild/protobuf";
import { DEFAULT_PROJECT } from "../core/projects.js";
import { type Caller, CallerSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { Grant } from "../gen/barista/node/v1alpha1/projects_pb.js";

/** The node runs as root, so by default a caller from elsewhere must not have it read the host's files. */
const REMOTE_GRANTS = [
  Grant.PRIVATE_NETWORK,
  Grant.UNWALLED_RUNTIMES,
  Grant.REGISTRY_LOGIN,
  Grant.REGISTRY_PUSH,
];

/** Without a project, an administrator acts in the default one and sees all. */
export function administrator(
  name: "socket" | "token" | "anonymous" | "console",
  project?: string,
): Caller {
  return create(CallerSchema, {
    name,
    project: project ?? DEFAULT_PROJECT,
    seesAll: project === undefined,
    isAdmin: true,
    grants: name === "socket" ? [Grant.HOST_PATHS, ...REMOTE_GRANTS] : REMOTE_GRANTS,
  });
}

export function confined(caller: Caller): Caller {
  // The socket's name alone opens the host's folders.
  const name = caller.isAdmin ? "confined" : caller.name;
  return { ...caller, name, isAdmin: false, seesAll: false, grants: [] };
}

export const E2B_KEY: Caller = create(CallerSchema, {
  name: "e2b-key",
  project: DEFAULT_PROJECT,
  grants: REMOTE_GRANTS,
});

/** Whoever has shown the token of one of E2B's sandboxes, which may be in any project. */
export const SANDBOX_TOKEN: Caller = create(CallerSchema, {
  name: "sandbox-token",
  project: DEFAULT_PROJECT,
  seesAll: true,
});
