import { expect, test } from "vitest";
import { IS_FULL } from "../support/extent.js";
import { allVerbs } from "../support/verbs.js";
import { runHistory } from "./history.js";

const FULL_HISTORIES = 2000;
const FIRST_SEED = Number(process.env.SEED ?? 1);
const HISTORIES = Number(process.env.HISTORIES ?? (IS_FULL ? FULL_HISTORIES : 200));

/** Invariants prove nothing about cases that no history comes to. */
const MUST_REACH = [
  // No history forks.
  ...allVerbs
    .filter(({ kind }) => !/fork|capture|template|run/.test(kind))
    .flatMap(({ kind, steps }) => [
      `${kind} DONE`,
      `${kind} FAILED`,
      ...steps.map(({ name }) => `a crash in ${kind}: ${name}`),
    ]),
  ...["pause", "stop", "destroy"].map((kind) => `${kind} for the TTL`),
  "a destroy cancels an operation",
  "a removal spares a newly needed image",
  "a replay gets the same operation",
  "a restore adopts its sandbox",
  "a restore after an upgrade",
  "a resume falls back to a cold boot",
  "a rollback",
];

test(`${HISTORIES} random histories keep every invariant`, { timeout: 0 }, async () => {
  const reached = new Map<string, number>();
  for (let seed = FIRST_SEED; seed < FIRST_SEED + HISTORIES; seed++) {
    const { violation, trace } = await runHistory(seed, reached);
    if (!violation) continue;
    console.log(trace.join("\n"));
    expect.fail(`${violation} Replay it with SEED=${seed} HISTORIES=1.`);
  }
  if (HISTORIES < FULL_HISTORIES) return;
  expect(MUST_REACH.filter((name) => !reached.has(name))).toEqual([]);
});
