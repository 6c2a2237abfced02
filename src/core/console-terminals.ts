/**
 * Begins the id of a command that the console has started. It follows no other: a command waits for a client
 * that has gone without a word, as a closed page does, unless it was started not to.
 */
export const TERMINAL_PREFIX = "console-";
