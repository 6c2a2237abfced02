// The whole suite takes over an hour on two cores, much of it in booting emulated guests. This is
// what an ordinary run, such as CI's, takes of it. FULL=1 runs it all.

export const IS_FULL = process.env.FULL === "1";

/** How much the tests of large streams send. */
export const LARGE_MIB = IS_FULL ? 1024 : 32;

/** Of the files that run on each runtime, those that a runtime meets. It has its own tests besides. */
export const USUAL_FILES = {
  runsc: /./,
  microvm: /\/(fork|standby|egress\/secrets|upgrade|kill-at-every-step|t12-[\w-]+)\.test/,
  hypeman: /\/(fork|snapshots|standby|waking|kill-at-every-step|t(1|3|12)-[\w-]+)\.test/,
  fake: /\/(commands|exec|fork|greed|resources|snapshots|stop-signal|waking|kill-at-every-step|t(1|4|12)-[\w-]+)\.test/,
};

/** Whether a runtime meets the whole of such a file, and not only the tests that set it apart. */
export const meetsAll = (runtime: string) => IS_FULL || runtime === "runsc";

/** The moments at which the node is killed. After a step, its effect is not yet journaled. */
export const USUAL_CRASHES = {
  // Operations that only delegate get one moment each. The model test has all of their steps.
  runsc:
    /^after (?!run (start|fork|wait)|fork_many capture|create_template check|build_template (run|destroy)|(commit|export_capsule) capture|resize resume)/,
  microvm: /^after pause save$/,
  hypeman: /^after (pause save|resume roll-back)$/,
  fake: /^after start boot$/,
};

/** Set by scripts/hypeman-conformance. Otherwise the stand-in serves. */
export const IS_REAL_HYPEMAN = process.env.REAL_HYPEMAN === "1";
