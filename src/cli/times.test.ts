import { expect, test } from "vitest";
import { deadline, duration } from "./times.js";

const NOW = new Date("2030-01-31T12:00:00Z");
const when = (text: string) => deadline(text, undefined, NOW);

test.each(["5400", "5400s", "90m", "1h30m", "1.5h", " 1H 30M\r", "1 hour 30 mins", ".0625d"])(
  "%j is an hour and a half",
  (text) => {
    expect(duration(text)).toBe(5400);
    expect(when(text)).toEqual(new Date("2030-01-31T13:30:00Z"));
  },
);

test.each(["", "1h30", "1,5h", "-5m", "1:30", "1e3", "500ms", "1mo", "h", "1 000", "1.2.3s"])(
  "%j is no duration",
  (text) => {
    expect(() => duration(text)).toThrow(/Give a duration/);
    expect(() => when(text)).toThrow(/Give a duration/);
  },
);

test("only 0 and none mean for ever", () => {
  expect(["0", "0s", "None", "0.2s"].map(duration)).toEqual([0, 0, 0, 1]);
  expect(when(" NONE ")).toBe("none");
});

test.each([
  "2030-01-31T18:00:00Z",
  "2030-01-31t18:00:00.000z",
  "2030-01-31 19:00+01:00",
  "2030-01-31 13:00:00 -0500",
])("%j is six in the evening", (text) => {
  expect(when(text)).toEqual(new Date("2030-01-31T18:00:00Z"));
});

test.each([
  ["2030-01-31T18:00", /time zone/],
  ["2030-02-30T18:00Z", /no such date/],
  ["2030-01-31T25:00Z", /no such date/],
  ["2030-01-31T11:00Z", /has passed/],
  ["0", /has passed/],
  ["01/02/2031", /such as 2030/],
  ["1896112800", /such as 2030/],
  ["99999999999d", /100 years/],
])("%j is refused as a deadline, with the reason", (text, reason) => {
  expect(() => when(text)).toThrow(reason);
});
