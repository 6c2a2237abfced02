import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, expect, test, vi } from "vitest";
import { environmentOf } from "./env-file.js";

const dir = mkdtempSync(join(tmpdir(), "barista-env-"));
afterAll(() => rmSync(dir, { recursive: true }));

function file(content: string | Buffer, name = "a.env") {
  writeFileSync(join(dir, name), content);
  return join(dir, name);
}

const TEXT = String.raw`NAME=Zoë
# It's a comment.

  export  SPACED = two words   # and a comment
URL=a://b?c=d#e
EMPTY= # nothing
PATH_LIKE=C:\new\$HOME
DOUBLE="a\n\"b\" # \\n \d" # "comment"
SINGLE=' $a\n '
PEM="one
# two
three"
PASSED
export=1
`;

test.each([
  ["UTF-8", TEXT],
  ["a BOM and CRLF", `\ufeff${TEXT.replaceAll("\n", "\r\n")}`],
  ["UTF-16LE", Buffer.from(`\ufeff${TEXT}`, "utf16le")],
  ["UTF-16BE", Buffer.from(`\ufeff${TEXT}`, "utf16le").swap16()],
])("a file with %s is read", async (_, content) => {
  vi.stubEnv("PASSED", "from here");
  expect(await environmentOf({ envFile: [file(content)] })).toEqual({
    NAME: "Zoë",
    SPACED: "two words",
    URL: "a://b?c=d#e",
    EMPTY: "",
    PATH_LIKE: "C:\\new\\$HOME",
    DOUBLE: 'a\n"b" # \\n \\d',
    SINGLE: " $a\\n ",
    PEM: "one\n# two\nthree",
    PASSED: "from here",
    export: "1",
  });
});

test("a later file wins over an earlier one, and -e over both", async () => {
  const envFile = [file("A=1\nB=1\nC=1"), file("B=2\nC=2", "b.env")];
  expect(await environmentOf({ envFile, env: { C: "3" } })).toEqual({ A: "1", B: "2", C: "3" });
});

test.each([
  ["KEY: hunter2", "KEY=VALUE"],
  ["=hunter2", "KEY=VALUE"],
  ["hunter2", "not set here"],
  ['KEY="hunter2\nB=1', "never closed"],
  ["KEY='a'hunter2", "closing quote"],
  ["KEY=a\u00a0hunter2", "no-break space"],
  ["KEY=hunter2\0", "UTF-8"],
  ["KEY=hunter2\u00e9", "UTF-8", "latin1"],
])("the line %j is refused by its number alone", async (line, cause, encoding = "utf8") => {
  const path = file(Buffer.from(`A='1\n2'\n${line}\n`, encoding as BufferEncoding));
  const message = await environmentOf({ envFile: [path] }).then(String, (error) => error.message);
  expect(message).toContain(`${path}:3: `);
  expect(message).toContain(cause);
  expect(message).not.toContain("hunter2");
});

test("a file that is missing or has no end is refused", async () => {
  await expect(environmentOf({ envFile: [join(dir, "no")] })).rejects.toThrow("cannot be read");
  await expect(environmentOf({ envFile: ["/dev/zero"] })).rejects.toThrow("over 1 MiB");
});
