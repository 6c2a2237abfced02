import { Transform } from "node:stream";

const ENTER = 0x0d;
const TILDE = 0x7e;
const D = 0x64;

/** Passes the keyboard on, apart from `~d` at the start of a line. ssh leaves that sequence alone. */
export function detachKeys(onDetach: () => void): Transform {
  let state: "line start" | "tilde" | "in line" = "line start";
  return new Transform({
    transform(keys: Buffer, _encoding, done) {
      const passed: number[] = [];
      for (const key of keys) {
        if (state === "tilde" && key === D) {
          this.push(Buffer.from(passed));
          return void setImmediate(onDetach);
        }
        if (state === "tilde") passed.push(TILDE);
        state =
          key === ENTER
            ? "line start"
            : state === "line start" && key === TILDE
              ? "tilde"
              : "in line";
        if (state !== "tilde") passed.push(key);
      }
      done(null, Buffer.from(passed));
    },
  });
}
