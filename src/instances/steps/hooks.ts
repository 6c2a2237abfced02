import { create } from "@bufbuild/protobuf";
import { guestUnreachable, quoteGuest } from "../../channel/guest-errors.js";
import type { Admission } from "../../engine/verb.js";
import type { Hook } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { HookKind } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import type { HookOutcome } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { HookOutcomeSchema, InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { OpenRequests } from "../open-requests.js";
import { withoutSecrets } from "../secrets.js";
import type { Run, Step } from "../verb.js";
import { thawSandbox } from "./guest-kernel.js";

const DEFAULT_TIMEOUT_MS = 30_000;
/** The guest enforces a hook's timeout. This is how much longer the node waits for it to say so. */
const REPLY_MARGIN_MS = 5000;

/** Why the workload goes on. A post-restore hook reads it in BARISTA_CAUSE. */
export type Cause = "resume" | "fork" | "checkpoint" | "failed-pause" | "failed-checkpoint";

/** Brings the workload to rest: it answers the requests that it has, and then its hook runs. */
export function quiesceStep(requests: OpenRequests): Step {
  return {
    name: "quiesce",
    isPlanned: (_, admission) =>
      wasRunning(admission) &&
      (hasHook(admission, "preSnapshot") ||
        requests.of(admission.draft.operation.instanceId).length > 0),
    async run(run) {
      const { id, record } = run.target;
      const cause = run.operation.kind === "pause" ? "pause" : "checkpoint";
      // A workload that asks for a checkpoint may be holding its answers until that is done.
      if (!isWorkloadsOwn(run)) await requests.letFinish(id, run.signal);
      // In the saved memory, a connection that was left open could look alive for ever.
      if (cause === "pause") requests.cutAll(id);
      run.notes.preSnapshotHook = await runHook(
        run,
        HookKind.PRE_SNAPSHOT,
        record.bootstrap?.preSnapshot,
        cause,
      );
    },
  };
}

export function postRestoreStep(cause: Cause, applies = (_: Admission) => true): Step {
  return {
    name: "post-restore-hook",
    isPlanned: (_, admission) => applies(admission) && hasHook(admission, "postRestore"),
    run: (run) => runPostRestoreHook(run, cause),
  };
}

/** Lets a workload go on that a capture may have left frozen or quiesced. */
export async function thaw(run: Run, cause: Cause): Promise<void> {
  await thawSandbox(run);
  await runPostRestoreHook(run, cause);
}

function hasHook({ tx, draft }: Admission, hook: "preSnapshot" | "postRestore"): boolean {
  return !!tx.edit(draft.operation.instanceId).bootstrap?.[hook]?.cmd.length;
}

/** Whether the workload asked for this checkpoint. Only a backup has a trigger too. */
export function isWorkloadsOwn({ operation, notes }: Run): boolean {
  return operation.kind === "checkpoint" && notes.trigger !== "" && !notes.isBackup;
}

export function wasRunning({ draft }: Admission): boolean {
  return draft.fromState === InstanceState.RUNNING;
}

async function runPostRestoreHook(run: Run, cause: Cause): Promise<void> {
  await runHook(run, HookKind.POST_RESTORE, run.target.record.bootstrap?.postRestore, cause);
}

/** A hook never fails its operation. The outcome is unset if the guest did not answer. */
async function runHook(
  run: Run,
  kind: HookKind,
  hook: Hook | undefined,
  cause: string,
): Promise<HookOutcome | undefined> {
  if (!hook?.cmd.length) return create(HookOutcomeSchema);
  const name = `${HookKind[kind].toLowerCase()}_cmd`;
  const timeoutMs = hook.timeoutMs || DEFAULT_TIMEOUT_MS;
  const env = { BARISTA_CAUSE: cause, BARISTA_INSTANCE_ID: run.target.id };
  try {
    const { ran, timedOut, exitCode, stderrTail } = await run.target.guest.runHook(
      { kind, timeoutMs, env, runId: run.operation.opId },
      { signal: run.signal, timeoutMs: timeoutMs + REPLY_MARGIN_MS },
    );
    const quoted = quoteGuest(withoutSecrets(stderrTail, run.target.record));
    const said = quoted && ` (${quoted})`;
    if (timedOut) run.degrade(`HOOK_TIMEOUT: ${name} was killed after ${timeoutMs} ms${said}`);
    else if (exitCode !== 0) run.degrade(`${name} exited with ${exitCode}${said}`);
    return create(HookOutcomeSchema, { ran, timedOut, exitCode });
  } catch (error) {
    run.degrade(`${name} may not have run: ${guestUnreachable(error).message}`);
    return undefined;
  }
}
