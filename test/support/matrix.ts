// Which runtimes a run covers, and what each of them claims.

import { expect } from "vitest";
import { IS_FULL, USUAL_FILES } from "./extent.js";

const LOCAL = {
  memorySnapshot: true,
  liveCheckpoint: true,
  nodeNetwork: true,
  diskQuota: true,
  standby: true,
  egressControl: true,
  capsuleExport: true,
  capsuleImport: true,
  hardwareIsolation: false,
  cowFork: false,
  fullCopyFork: false,
  mounts: false,
  commit: false,
  resize: false,
  liveResize: false,
};

/** The conformance suite holds each runtime to this, and chooses its cases by it. */
export const CAPABILITIES = {
  runsc: {
    ...LOCAL,
    fullCopyFork: true,
    mounts: true,
    commit: true,
    resize: true,
    liveResize: true,
  },
  microvm: { ...LOCAL, cowFork: true, resize: true },
  hypeman: {
    ...LOCAL,
    liveCheckpoint: false,
    nodeNetwork: false,
    standby: false,
    egressControl: false,
    capsuleExport: false,
    capsuleImport: false,
    hardwareIsolation: true,
  },
  fake: {
    ...LOCAL,
    memorySnapshot: false,
    liveCheckpoint: false,
    nodeNetwork: false,
    diskQuota: false,
    standby: false,
    egressControl: false,
    capsuleExport: false,
    capsuleImport: false,
  },
};

export type RuntimeName = keyof typeof CAPABILITIES;

const ALL = Object.keys(CAPABILITIES);
const NAMED = process.env.RUNTIMES?.toLowerCase().match(/[^\s,]+/g);
if (NAMED?.some((name) => !ALL.includes(name))) throw new Error(`RUNTIMES may list only ${ALL}.`);

/** The runtimes for the current test file: all of them, or those with a capability. */
export function runtimesThat(can?: keyof typeof LOCAL) {
  const { testPath = "" } = expect.getState();
  const usual = ALL.filter((name) => IS_FULL || USUAL_FILES[name].test(testPath));
  return ((NAMED ?? usual) as RuntimeName[]).filter((name) => !can || CAPABILITIES[name][can]);
}
