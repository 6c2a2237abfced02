import { mark, sweep } from "./collect.js";
import { compact } from "./compact.js";
import { expand, verify } from "./expand.js";
import type { Job } from "./job.js";
import { PackFolder } from "./pack-folder.js";
import { scrub } from "./scrub.js";

const JOBS = { compact, expand, verify, mark, sweep, scrub };

type Jobs = typeof JOBS;
export type JobName = keyof Jobs;
export type JobResult<Name extends JobName> = ReturnType<Jobs[Name]>;
export type JobArguments<Name extends JobName> =
  Parameters<Jobs[Name]> extends [Job, ...infer Rest] ? Rest : never;

export function runJob(given: Omit<Job, "packs">, name: JobName, args: unknown[]): unknown {
  const job = { ...given, packs: new PackFolder(given.dir) };
  return (JOBS[name] as (job: Job, ...args: unknown[]) => unknown)(job, ...args);
}
