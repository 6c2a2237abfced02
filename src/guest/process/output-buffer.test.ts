import fc from "fast-check";
import { expect, test, vi } from "vitest";
import { type Channel, OutputBuffer } from "./output-buffer.js";

const ignore = () => {};

test("a client that confirms gets every byte once and on its own channel, however often it is cut off", () => {
  const write = fc.tuple(fc.constantFrom<Channel>("stdout", "stderr"), fc.string({ minLength: 1 }));
  const step = fc.oneof(write, fc.constantFrom("take", "lose", "confirm"));
  const law = fc.property(fc.array(step, { size: "large" }), (steps) => {
    const buffer = new OutputBuffer(16);
    buffer.keepUnconfirmed(true);
    const sent = { stdout: "", stderr: "" };
    const received = { ...sent };
    const receivedBytes = () => received.stdout.length + received.stderr.length;
    let reader = buffer.open(0, ignore, 7);
    const take = () => {
      const chunk = reader.take();
      if (chunk) received[chunk.channel] += chunk.data;
      return chunk;
    };
    for (const step of steps) {
      if (step === "take") take();
      else if (step === "confirm") buffer.confirm(receivedBytes());
      else if (step === "lose") {
        reader.take();
        reader.close();
        reader = buffer.open(receivedBytes(), ignore, 7);
      } else {
        buffer.append(step[0], Buffer.from(step[1]));
        sent[step[0]] += step[1];
      }
    }
    while (take());
    expect(received).toEqual(sent);
  });
  fc.assert(law, { seed: Number(process.env.SEED ?? 1) });
});

test("a stuck reader keeps the buffer full only until it is closed", () => {
  const buffer = new OutputBuffer(10_000);
  const reader = buffer.open(0, ignore);
  for (let count = 0; count < 5; count++) buffer.append("stdout", Buffer.alloc(5000));
  buffer.onRoom = vi.fn();
  expect(buffer.full).toBe(true);
  reader.close();
  expect(buffer.onRoom).toHaveBeenCalledOnce();
  expect(buffer.open(0, ignore).offset).toBe(15_000);
});

test("of confirmed output only a screenful or so is kept", () => {
  const buffer = new OutputBuffer(4 << 20);
  for (let count = 0; count < 128; count++) buffer.append("stdout", Buffer.alloc(8192));
  buffer.confirm(buffer.endOffset);
  expect(buffer.heldBytes).toBe(64 << 10);
});
