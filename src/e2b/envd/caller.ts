import { posix } from "node:path";
import { createContextKey, type HandlerContext } from "@connectrpc/connect";
import { required } from "../../core/required.js";
import { fromConnectError } from "../../core/wire-errors.js";
import { ErrorReason, type Instance } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { User } from "../../gen/barista/types/v1alpha1/types_pb.js";
import type { Adapter } from "../adapter.js";
import { idOf, labelOf } from "../sandbox.js";

/** The account that E2B's templates have. An image without it gets root, unless it names a user. */
const USUAL_USER = "user";

/** A list is one message, which the node has to hold. This bounds the guest's text in it. */
export const MAX_LIST_MIB = 16;

/** The client of one authenticated request: its sandbox, and the user that it acts as. */
export class Caller {
  constructor(
    readonly adapter: Adapter,
    readonly instanceId: string,
    /** Empty for the sandbox's default user. */
    private readonly username: string,
    /** For each call to the node, so that it ends with the request. */
    readonly options: { signal: AbortSignal },
    /** Where its commands start. Empty means the user's home. */
    readonly workdir = "",
  ) {}

  get node() {
    return this.adapter.node;
  }

  user(): Promise<User> {
    const { instanceId, username: user } = this;
    const request = { instanceId, user, fallback: USUAL_USER };
    return retryIfCut(() => this.node.getUser(request, this.options));
  }

  /** Makes a folder and those above it, and says whether it is new. */
  async makeFolders({ user }: User, path: string): Promise<boolean> {
    const request = { instanceId: this.instanceId, path, user, parents: true };
    return (await this.node.makeDirectory(request, this.options)).created;
  }
}

/** For a call that changes nothing: makes it again if a snapshot or a fork cuts its connection. */
export async function retryIfCut<T>(call: () => Promise<T>): Promise<T> {
  try {
    return await call();
  } catch (caught) {
    if (fromConnectError(caught).reason !== ErrorReason.GUEST_UNREACHABLE) throw caught;
    return call();
  }
}

/** A relative path, or one that begins with `~`, starts at the user's home folder. */
export function pathFor({ home }: User, path: string): string {
  return posix.resolve(home, path.replace(/^~(?=\/|$)/, "."));
}

export const sandboxOfCall = createContextKey<{ adapter: Adapter; sandbox?: Instance } | undefined>(
  undefined,
);

/** A Connect call names its user as in basic authentication, with no password. */
export function callerOf({
  values,
  requestHeader,
  signal,
}: Pick<HandlerContext, "values" | "requestHeader" | "signal">): Caller {
  const { adapter, sandbox: found } = required(values.get(sandboxOfCall), "the adapter of a call");
  const sandbox = required(found, "the sandbox of a call");
  const [, encoded = ""] = /^Basic (.*)$/i.exec(requestHeader.get("authorization") ?? "") ?? [];
  const username = Buffer.from(encoded, "base64").toString().replace(/:$/, "");
  return new Caller(adapter, idOf(sandbox), username, { signal }, labelOf(sandbox, "workdir"));
}
