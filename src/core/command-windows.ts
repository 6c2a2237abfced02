// The figures on which the two ends of a detachable command's stream agree.

/** How far a client's input may run ahead of what the command has taken. */
export const INPUT_WINDOW_BYTES = 1 << 20;

/** Each end confirms what it has taken at least this often. */
export const CONFIRM_EVERY_BYTES = 256 << 10;
export const CONFIRM_EVERY_FRAMES = 256;
