import { BaseSequencer, type TestSpecification } from "vitest/node";

/** The files that take longest, roughly in that order. */
const LONG = [
  "faults/kill-at-every-step",
  "fleet/",
  "bucket/node",
  "e2b/recipes",
  "t11-compatibility",
  "egress/clients",
  "gateway/",
  "e2b/",
  "conformance/fork",
  "conformance/greed",
  "package/install.",
  "console/",
  "cli/demo",
  "t7-agent-session",
  "team-day",
  "egress/",
  "hypeman/",
  "runsc/",
  "model/",
  "microvm/machine",
  "faults/",
  "acp/",
  "examples/",
];

/** Starts the long files first, so that no processor idles at the end while one of them runs on. */
export class LongestFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]) {
    const rank = ({ moduleId }: TestSpecification) => {
      const path = moduleId.slice(this.ctx.config.root.length);
      const at = LONG.findIndex((name) => path.startsWith("/test/") && path.includes(name));
      // The tests beside the source are the shortest of all.
      return at >= 0 ? at : LONG.length + Number(path.startsWith("/src/"));
    };
    return (await super.sort(files)).sort((one, other) => rank(one) - rank(other));
  }
}
