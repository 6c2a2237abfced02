import { Readable } from "node:stream";
import fc from "fast-check";
import { expect, test } from "vitest";
import { type Line, readLines } from "./messages.js";

async function linesOf(chunks: Iterable<Buffer>) {
  const lines: Line[] = [];
  for await (const line of readLines(Readable.from(chunks), "agent")) lines.push(line);
  return lines;
}

test("messages keep their bytes, wherever the stream is cut and however lines end", () => {
  const texts = fc.array(fc.string({ unit: "binary" }));
  const endings = fc.constantFrom("\n", "\r\n");
  return fc.assert(
    fc.asyncProperty(texts, endings, fc.integer({ min: 1, max: 99 }), async (all, end, size) => {
      const messages = all.map((method) => ({ jsonrpc: "2.0", method }));
      const whole = Buffer.from(messages.map((it) => JSON.stringify(it) + end).join(""));
      const chunks = Array.from({ length: Math.ceil(whole.length / size) }, (_, n) =>
        whole.subarray(n * size, (n + 1) * size),
      );
      const lines = await linesOf(chunks);
      expect(lines.map(({ message }) => message)).toEqual(messages);
      expect(Buffer.concat(lines.map(({ bytes }) => bytes)).equals(whole)).toBe(true);
    }),
  );
});

test("a batch is taken apart, and a log line is no message even if it is JSON", async () => {
  const text = '[{"jsonrpc":"2.0","id":1},{"jsonrpc":"2.0","id":2}]\n\n{"level":30}\nnull\nbye';
  const lines = await linesOf([Buffer.from(text)]);
  expect(lines.map(({ bytes, message }) => message?.id ?? String(bytes))).toEqual([
    1,
    2,
    '{"level":30}\n',
    "null\n",
    "bye\n",
  ]);
});

test("a line without an end is given up on", async () => {
  const chunks = Array(65).fill(Buffer.alloc(1 << 20, "x"));
  await expect(linesOf(chunks)).rejects.toThrow("The agent has sent 64 MiB without a newline");
});
