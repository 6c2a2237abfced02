// Loaded into a node with --import. It prints each milestone with its time, for timeline.ts.
import { subscribe } from "node:diagnostics_channel";

let lines = "";
subscribe("barista:milestone", (name) => {
  // They are printed later, so that the printing is not among what is timed.
  if (!lines) setTimeout(print, 1500).unref();
  lines += `MILESTONE ${process.hrtime.bigint()} ${name}\n`;
});

function print() {
  process.stderr.write(lines);
  lines = "";
}
