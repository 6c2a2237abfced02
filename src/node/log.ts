import { type Logger, pino, stdTimeFunctions } from "pino";

/** How much may wait for a reader of stderr that has fallen behind. */
const MAX_BACKLOG_BYTES = 1 << 20;

interface NodeLog {
  log: Logger;
  /** How many lines stderr has not taken. */
  droppedLines(): number;
}

/**
 * JSON lines on stderr. A line that cannot be written is dropped, where pino's own destination
 * would block on a full pipe and throw on a full disk.
 */
export function openLog(level: string): NodeLog {
  const { stderr } = process;
  let dropped = 0;
  stderr.on("error", () => {});
  function write(line: string): void {
    if (stderr.writableLength > MAX_BACKLOG_BYTES) dropped++;
    else stderr.write(line, (error) => error && dropped++);
  }
  const formatters = { level: (label: string) => ({ level: label }) };
  const log = pino(
    { level, base: null, timestamp: stdTimeFunctions.isoTime, formatters },
    { write },
  );
  return { log, droppedLines: () => dropped };
}
