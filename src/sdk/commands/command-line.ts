/** A program with its arguments, or a line for `/bin/sh -c`. */
export type CommandLine = string[] | string;

export function argvOf(command: CommandLine | undefined): string[] | undefined {
  return typeof command === "string" ? ["/bin/sh", "-c", command] : command;
}
