import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { Turns } from "./turns.js";

const PATIENCE_MS = 1000;
const prompt = (id: unknown, sessionId: string) => ({
  id,
  method: "session/prompt",
  params: { sessionId },
});
const question = (id: unknown, sessionId: string) => ({
  id,
  method: "session/request_permission",
  params: { sessionId },
});
const report = (state: string) => ({
  method: "session/update",
  params: { sessionId: "a", update: { sessionUpdate: "state_update", state } },
});

let turns: Turns;
beforeEach(() => {
  vi.useFakeTimers();
  turns = new Turns(PATIENCE_MS, () => {});
});
afterEach(() => vi.useRealTimers());

test("a turn ends with the response to its own id, although both sides count from the same number", () => {
  turns.noteFromEditor(prompt(0, "a"));
  turns.noteFromAgent(question(0, "a"));
  turns.noteFromEditor({ id: 0, result: {} });
  turns.noteFromAgent({ id: "0", result: {} });
  vi.advanceTimersByTime(PATIENCE_MS);
  expect(turns.isBusy).toBe(true);
  turns.noteFromAgent({ id: 0, error: {} });
  expect(turns.isBusy).toBe(false);
});

test("an overdue question lets only its own session rest, and only until it is answered", () => {
  turns.noteFromEditor(prompt(1, "a"));
  turns.noteFromEditor(prompt(2, "b"));
  turns.noteFromAgent(question(1, "a"));
  vi.advanceTimersByTime(PATIENCE_MS);
  expect(turns.isBusy).toBe(true);
  turns.noteFromAgent({ id: 2, result: {} });
  expect(turns.isBusy).toBe(false);
  turns.noteFromEditor({ id: 1, result: {} });
  expect(turns.isBusy).toBe(true);
});

test("a question that was never answered has no bearing on a later turn", () => {
  turns.noteFromEditor(prompt(1, "a"));
  turns.noteFromAgent(question(1, "a"));
  turns.noteFromAgent({ id: 1, result: {} });
  turns.noteFromEditor(prompt(2, "a"));
  vi.advanceTimersByTime(PATIENCE_MS);
  expect(turns.isBusy).toBe(true);
});

test("in ACP 2 a turn outlasts the response to its prompt, until the session is idle", () => {
  turns.noteFromEditor(prompt(1, "a"));
  turns.noteFromAgent(report("running"));
  turns.noteFromAgent({ id: 1, result: {} });
  expect(turns.isBusy).toBe(true);
  turns.noteFromAgent(question(1, "a"));
  turns.noteFromAgent(report("requires_action"));
  vi.advanceTimersByTime(PATIENCE_MS);
  expect(turns.isBusy).toBe(false);
  turns.noteFromEditor({ id: 1, result: {} });
  expect(turns.isBusy).toBe(true);
  turns.noteFromAgent(report("idle"));
  expect(turns.isBusy).toBe(false);
});
