// Readers for durations and times. The parser puts the option's name before their messages.
import { InvalidArgumentError } from "commander";
import { secondsIn } from "../core/duration.js";

const RFC_3339 = /^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|[+-]\d\d:?\d\d)?$/;
const MAX_SECONDS = 100 * 365 * 86_400;

/** Seconds, from `90`, `1h30m` or `1.5 hours`. `none` is 0. */
export function duration(text: string): number {
  const words = text.trim().toLowerCase();
  const seconds = words === "none" ? 0 : boundedSeconds(words);
  if (seconds !== undefined) return seconds;
  throw new InvalidArgumentError("Give a duration in s, m, h or d, such as 90s or 1h30m, or none.");
}

/** A time to come, as a duration from now or in RFC 3339. Commander cannot store a null. */
export function deadline(text: string, _earlier?: unknown, now = new Date()): Date | "none" {
  const words = text.trim().toLowerCase();
  if (words === "none") return "none";
  // A date without its dashes, or seconds since the epoch, would pass for a long duration.
  const seconds = /^\d{8,}$/.test(words) ? undefined : boundedSeconds(words);
  const time = seconds === undefined ? timeIn(words) : new Date(now.getTime() + seconds * 1000);
  if (time > now) return time;
  throw new InvalidArgumentError("That time has passed. Give a later one, or none.");
}

/** A day that has begun, as a date or as a duration before now. */
export function day(text: string, _earlier?: unknown, now = new Date()): Date {
  const words = text.trim().toLowerCase();
  if (/^\d{4}-\d\d-\d\d$/.test(words)) return timeIn(`${words}T00:00Z`);
  // A bare number could be a year, or a count of days.
  const seconds = /^\d+$/.test(words) ? undefined : boundedSeconds(words);
  if (seconds !== undefined) return new Date(Math.max(0, now.getTime() - seconds * 1000));
  throw new InvalidArgumentError("Give a date such as 2030-01-31, or a duration such as 30d.");
}

function boundedSeconds(words: string): number | undefined {
  const seconds = secondsIn(words);
  if (seconds === undefined || seconds <= MAX_SECONDS) return seconds;
  throw new InvalidArgumentError("Give at most 100 years, or none.");
}

function timeIn(words: string): Date {
  const [, date, clock, zone] = RFC_3339.exec(words.toUpperCase()) ?? [];
  if (!date) {
    throw new InvalidArgumentError(
      "Give a duration from now, such as 1h30m, a time such as 2030-01-31T18:00:00Z, or none.",
    );
  }
  if (!zone) throw new InvalidArgumentError("Add the time zone, such as Z or +01:00.");
  const time = new Date(`${date}T${clock}${zone}`);
  // Date would read February 30 as a day in March.
  if (!Number.isNaN(time.getTime()) && new Date(date).toISOString().startsWith(date)) return time;
  throw new InvalidArgumentError("There is no such date or time.");
}
