// Stands in for an agent late in a long session: HEAP_MIB of small objects on the garbage-collected
// heap. A request for /turn reads all of them, in no order, and makes garbage as it goes.
const { randomBytes } = require("node:crypto");
const fs = require("node:fs");
const http = require("node:http");
const v8 = require("node:v8");

const PARTS_PER_MESSAGE = 6;
const MESSAGES_PER_CHECK = 2000;

const secret = randomBytes(16).toString("hex");
const messages = [];
let random = 1;

function below(limit) {
  random = (random * 48_271) % 2_147_483_647;
  return random % limit;
}

/** Like an agent's, the messages come from JSON, and refer to earlier ones. */
function addMessage() {
  const parts = Array.from({ length: PARTS_PER_MESSAGE }, (_, index) => ({
    type: index % 2 ? "tool_result" : "text",
    text: secret.repeat(1 + below(24)) + random,
    lines: [below(1000), below(1000)],
  }));
  const message = JSON.parse(JSON.stringify({ id: `message-${messages.length}`, parts }));
  message.repliesTo = messages[below(messages.length || 1)];
  // The list is kept shuffled, so that its order says nothing of where a message lies in memory.
  const place = below(messages.length + 1);
  messages.push(messages[place]);
  messages[place] = message;
}

/** The digest is the same at each turn, unless memory was lost. */
function turn() {
  let digest = 0;
  for (const { id, parts, repliesTo } of messages) {
    const summary = parts.map(({ text, lines }) => text.charCodeAt(text.length - 1) + lines[0]);
    for (const value of [...summary, id.length, repliesTo?.parts.length ?? 0])
      digest = (Math.imul(digest, 31) + value) | 0;
  }
  return { secret, digest };
}

while (v8.getHeapStatistics().used_heap_size < Number(process.env.HEAP_MIB) * 2 ** 20)
  for (let count = 0; count < MESSAGES_PER_CHECK; count++) addMessage();

http
  .createServer(({ url }, response) => {
    response.end(JSON.stringify(url === "/turn" ? turn() : { secret }));
  })
  .listen(8000, "0.0.0.0", () => fs.writeFileSync("/tmp/ready", ""));
