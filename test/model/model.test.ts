import { expect, test } from "vitest";
import { IS_FULL } from "../support/extent.js";
import { allVerbs } from "../support/verbs.js";
import { runHistory } from "./history.js";
import { OPENINGS } from "./openings.js";

const USUAL_HISTORIES = 250;
const FULL_HISTORIES = 2000;
const FIRST_SEED = Number(process.env.SEED ?? 1);
const HISTORIES = Number(process.env.HISTORIES ?? (IS_FULL ? FULL_HISTORIES : USUAL_HISTORIES));

/** Invariants prove nothing about cases that no history comes to. */
const MUST_REACH = [
  ...allVerbs.flatMap(({ kind, steps }) => [
    `${kind} DONE`,
    `${kind} FAILED`,
    ...steps.map(({ name }) => `a crash in ${kind}: ${name}`),
  ]),
  ...["start", "stop", "pause", "resume"].map((kind) => `a ${kind} is already there`),
  "a destroy cancels an operation",
  "a fork falls back to a cold boot",
  "a fork of a snapshot",
  "a fork of an instance",
  "a replay gets the same operation",
  "a request times out in the queue",
  "a restore after an upgrade",
  "a resume falls back to a cold boot",
  "a rollback",
  "a stopped instance's files are read",
  "a volume is read",
  "a volume is written",
  "a wake finds its standby dead",
  "a wake from standby",
  "an address changes hands",
  "an import ends PAUSED",
];

/** Only a full run is sure to come to these. */
const RARE = [
  ...["pause", "stop", "destroy"].map((kind) => `${kind} for the TTL`),
  "a removal spares a newly needed image",
  "a restore adopts its sandbox",
];

test("the usual histories take every opening at least twice", () => {
  expect(USUAL_HISTORIES).toBeGreaterThanOrEqual(2 * OPENINGS.length);
});

test(`${HISTORIES} random histories keep every invariant`, { timeout: 0 }, async () => {
  const reached = new Map<string, number>();
  for (let seed = FIRST_SEED; seed < FIRST_SEED + HISTORIES; seed++) {
    const { violation, trace } = await runHistory(seed, reached);
    if (!violation) continue;
    console.log(trace.join("\n"));
    expect.fail(`${violation} Replay it with SEED=${seed} HISTORIES=1.`);
  }
  if (HISTORIES < USUAL_HISTORIES) return;
  const wanted = HISTORIES < FULL_HISTORIES ? MUST_REACH : [...MUST_REACH, ...RARE];
  expect(wanted.filter((name) => !reached.has(name))).toEqual([]);
});
