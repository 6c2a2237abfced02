import fc from "fast-check";
import { expect, test, vi } from "vitest";
import { type Channel, OutputBuffer } from "./output-buffer.js";

const never = new AbortController().signal;

test("a reader gets every byte once and on its own channel, however far it lags", async () => {
  const write = fc.tuple(
    fc.constantFrom<Channel>("stdout", "stderr"),
    fc.string({ minLength: 1 }),
    fc.nat(4),
  );
  const law = fc.asyncProperty(fc.array(write), async (writes) => {
    const buffer = new OutputBuffer(16);
    const sent = { stdout: "", stderr: "" };
    const received = { ...sent };
    const reading = (async () => {
      for await (const { channel, data } of buffer.read(0, never)) received[channel] += data;
    })();
    for (const [channel, text, turns] of writes) {
      buffer.append(channel, Buffer.from(text));
      sent[channel] += text;
      for (let turn = 0; turn < turns; turn++) await undefined;
    }
    buffer.end();
    await reading;
    expect(received).toEqual(sent);
  });
  await fc.assert(law);
});

test("a stuck reader keeps the buffer full only until it is aborted", async () => {
  const buffer = new OutputBuffer(10_000);
  buffer.onRoom = vi.fn();
  const stream = new AbortController();
  const first = buffer.read(0, stream.signal).next();
  for (let count = 0; count < 5; count++) buffer.append("stdout", Buffer.alloc(5000));
  await first;
  expect(buffer.full).toBe(true);
  expect(buffer.onRoom).not.toHaveBeenCalled();
  stream.abort();
  expect(buffer.onRoom).toHaveBeenCalledOnce();
  expect((await buffer.read(0, never).next()).value).toMatchObject({ offset: 15_000 });
});
