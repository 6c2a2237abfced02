import { spawn } from "node:child_process";
import { once } from "node:events";
import { text } from "node:stream/consumers";

/** What a program prints. It throws at the end if the program has failed. */
export async function* outputOf(
  program: string,
  args: string[],
  input?: Buffer,
): AsyncGenerator<Buffer> {
  // The variable keeps the tar of macOS from adding files of its own.
  const child = spawn(program, args, { env: { ...process.env, COPYFILE_DISABLE: "1" } });
  child.stdin.on("error", () => {}).end(input);
  await once(child, "spawn");
  const ended = Promise.all([once(child, "close"), text(child.stderr)]);
  try {
    yield* child.stdout;
    const [[code], complaint] = await ended;
    if (code !== 0) throw new Error(complaint.trim());
  } finally {
    child.kill();
  }
}
