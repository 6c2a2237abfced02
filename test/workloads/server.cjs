// An event-loop workload with a secret in memory. Tests drive it over HTTP on port 8000: the path
// names one of the actions below, and the query is its argument.
const { randomBytes, randomFillSync, randomInt } = require("node:crypto");
const fs = require("node:fs");
const http = require("node:http");
const net = require("node:net");
const { setTimeout: sleep } = require("node:timers/promises");

const state = {
  secret: randomBytes(16).toString("hex"),
  writes: 0,
  loopback: 0,
  outside: 0,
  ended: 0,
};
const heap = Array.from({ length: Number(process.env.HEAP_MIB ?? 0) }, (_, n) =>
  fill(n, Buffer.allocUnsafeSlow(1 << 20)),
);
const held = [];
let churning = false;

const quietly = (socket) => socket.on("error", () => {});
net.createServer((socket) => quietly(socket).pipe(socket)).listen(7, "127.0.0.1");

/** Random bytes. With HEAP_TEXT, three blocks in four are random lines of Node's own source. */
function fill(block, bytes) {
  if (!process.env.HEAP_TEXT || block % 4 === 0) return randomFillSync(bytes);
  fill.lines ??= Object.values(process.binding("natives")).join("\n").split("\n");
  for (let at = 0; at < bytes.length; )
    at += bytes.write(`${fill.lines[randomInt(fill.lines.length)]}\n`, at) || 1;
  return bytes;
}

/** Whether a new connection echoes. A pause may cut it. */
function echo(host) {
  return new Promise((resolve) => {
    const socket = quietly(net.connect(7, host));
    socket.once("data", () => resolve(true)).once("close", () => resolve(false));
    socket.setTimeout(3000, () => socket.destroy()).end("x");
  });
}

async function repeat(work) {
  while (churning) {
    await work();
    await sleep(Math.random() * 10);
  }
}

function write() {
  fs.appendFileSync("/writes", `${++state.writes}\n`);
}

const actions = {
  state: () => ({ ...state, heapMib: heap.length }),
  write,
  /** Changes every page of the heap. */
  dirty() {
    for (const block of heap) for (let at = 0; at < block.length; at += 4096) block[at]++;
  },
  /** Replaces this share of each MiB of the heap, in one run at a random place. */
  change(share) {
    for (const [n, block] of heap.entries()) {
      const bytes = Math.round(block.length * Number(share));
      const at = randomInt(block.length - bytes);
      fill(n, block.subarray(at, at + bytes));
    }
  },
  echo,
  churn(outside) {
    churning = true;
    repeat(write);
    repeat(async () => (await echo("127.0.0.1")) && state.loopback++);
    repeat(async () => (await echo(outside)) && state.outside++);
  },
  calm() {
    churning = false;
  },
  /** How often the event loop turns while it should be asleep. */
  async turns() {
    const count = () => performance.nodeTiming.uvMetricsInfo.loopCount;
    const before = count();
    await sleep(200);
    return count() - before;
  },
  /** Opens HOST:PORT and leaves it open. */
  hold(target) {
    const [host, port] = target.split(":");
    const socket = quietly(net.connect(Number(port), host)).resume();
    held.push(socket.once("close", () => state.ended++));
  },
  connecting: () => held.filter((socket) => socket.connecting).length,
  halfClose: () => void held.at(-1).end(),
  drop: () => void held.splice(0).map((socket) => socket.destroy()),
  dropLater: (ms) => void setTimeout(actions.drop, Number(ms)),
};

http
  .createServer(async (request, response) => {
    const [name, argument] = request.url.slice(1).split("?");
    response.end(JSON.stringify((await actions[name](argument)) ?? null));
  })
  .listen(8000, "0.0.0.0", () => fs.writeFileSync("/tmp/ready", ""));
