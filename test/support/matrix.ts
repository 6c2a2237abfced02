// Which runtimes a run covers, and what each of them claims.

const LOCAL = {
  memorySnapshot: true,
  liveCheckpoint: true,
  nodeNetwork: true,
  diskQuota: true,
  hardwareIsolation: false,
};

/** The conformance suite holds each runtime to this, and chooses its cases by it. */
export const CAPABILITIES = {
  runsc: LOCAL,
  microvm: LOCAL,
  hypeman: { ...LOCAL, liveCheckpoint: false, nodeNetwork: false, hardwareIsolation: true },
  fake: {
    ...LOCAL,
    memorySnapshot: false,
    liveCheckpoint: false,
    nodeNetwork: false,
    diskQuota: false,
  },
};

export type RuntimeName = keyof typeof CAPABILITIES;

const ALL = Object.keys(CAPABILITIES);
export const RUNTIMES = (process.env.RUNTIMES?.toLowerCase().match(/[^\s,]+/g) ??
  ALL) as RuntimeName[];
if (RUNTIMES.some((name) => !ALL.includes(name))) throw new Error(`RUNTIMES may list only ${ALL}.`);

export const runtimesThat = (can: keyof typeof LOCAL) =>
  RUNTIMES.filter((name) => CAPABILITIES[name][can]);

/** Set by scripts/hypeman-conformance. Otherwise the stand-in serves. */
export const IS_REAL_HYPEMAN = process.env.REAL_HYPEMAN === "1";
