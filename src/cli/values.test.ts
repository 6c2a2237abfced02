import { expect, test, vi } from "vitest";
import { oneOf, pair, selector, trueOrFalse, variable, wholeNumber } from "./values.js";

test.each(["", "1.5", "-1", "1e3", "0x10", "2G", "4294967296"])("%j is no whole number", (text) => {
  expect(() => wholeNumber(0)(text)).toThrow(/whole number/);
});

test("a number may come with a line ending", () => {
  expect(wholeNumber(1, 65535)("8080\r")).toBe(8080);
});

test("true and false are read in any case, and nothing else is", () => {
  expect(["True", "FALSE"].map(trueOrFalse)).toEqual([true, false]);
  expect(() => trueOrFalse("box")).toThrow(/true or false/);
});

test("a value keeps its equals signs, quotes and newlines, and may be empty", () => {
  expect(pair("B=", pair('A="x=1"\ny'))).toEqual({ A: '"x=1"\ny', B: "" });
});

test.each(["", "A", "=1"])("%j is no pair", (text) => {
  expect(() => pair(text)).toThrow(/KEY=VALUE/);
});

test("a bare name takes this process's value, and is refused if there is none", () => {
  vi.stubEnv("PASSED_ON", "yes");
  expect(variable("PASSED_ON")).toEqual({ PASSED_ON: "yes" });
  vi.unstubAllEnvs();
  expect(() => variable("PASSED_ON")).toThrow(/PASSED_ON is not set/);
});

test("a choice is read in any case, and a wrong one lists them all", () => {
  const read = oneOf({ pause: 1, stop: 2 });
  expect(read(" Stop\r")).toBe(2);
  expect(() => read("constructor")).toThrow("Give one of pause, stop.");
});

test.each(["", " ", "team", "=a", "__proto__=a", "tier=2"])(
  "%j cannot widen a selector",
  (text) => {
    expect(() => selector(text, { tier: "1" })).toThrow();
  },
);
