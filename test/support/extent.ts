// The whole suite takes over an hour on two cores, much of it in booting emulated guests. This is
// what an ordinary run, such as CI's, takes of it. FULL=1 runs it all.

export const IS_FULL = process.env.FULL === "1";

/** How much the tests of large streams send. */
export const LARGE_MIB = IS_FULL ? 1024 : 128;

/** Of the files that run on each runtime, those that a runtime meets. */
export const USUAL_FILES = {
  runsc: /./,
  // T7 is left to the full run. Beside other tests, its two emulated Node.js guests take minutes.
  microvm: /\/(exec|fork|kill-at-every-step|t(1|3|12)-[\w-]+)\.test/,
  hypeman: /\/(exec|fork|rollback|snapshots|kill-at-every-step|t(1|3|7|12)-[\w-]+)\.test/,
  fake: /\/(exec|folders|fork|lifecycle|limits|resources|snapshots|kill-at-every-step|t(1|4|5|12)-[\w-]+)\.test/,
};

/** The moments at which the node is killed. After a step, its effect is not yet journaled. */
export const USUAL_CRASHES = {
  runsc: /^after /,
  microvm: /^after (pause save|resume restore|checkpoint capture|fork restore)$/,
  hypeman: /^after (start boot|pause save|resume (roll-back|restore|cold-boot))$/,
  fake: /^after (start boot|pause release|destroy delete-instance)$/,
};

/** Set by scripts/hypeman-conformance. Otherwise the stand-in serves. */
export const IS_REAL_HYPEMAN = process.env.REAL_HYPEMAN === "1";
