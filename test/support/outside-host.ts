import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { run } from "../../src/host/programs.js";

/**
 * Port 6 sends without end, port 7 echoes, port 80 tells the caller its address, port 8 never closes,
 * port 9 never answers. What comes to UDP port 7 is printed, with its source.
 */
const SERVERS = `
  const net = require("node:net");
  const serve = (port, handle) =>
    net.createServer({ allowHalfOpen: port === 8 }, (socket) => handle(socket.on("error", () => {})))
      .listen(port, "0.0.0.0");
  serve(6, (socket) => {
    const timer = setInterval(() => socket.write("more\\n"), 20);
    socket.on("close", () => clearInterval(timer));
  });
  serve(7, (socket) => socket.pipe(socket));
  require("node:dgram").createSocket("udp4").bind(7)
    .on("message", (text, { address, port }) => console.log(address, String(port), String(text).trim()));
  serve(8, () => {});
  serve(80, (socket) => socket.end(socket.remoteAddress + "\\n")).on("listening", () => console.log("up"));
  process.stdin.resume().on("end", process.exit);`;
const SILENCE =
  "add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule ip t c tcp dport 9 drop";

let made = 0;

/**
 * A host in a network namespace of its own, linked to the tests'. The default range is one that
 * the node treats as the internet.
 */
export async function outsideHost(range = "203.0.113", servers = SERVERS) {
  // Test files run side by side in one namespace, so each worker has its own addresses.
  const last = 16 + Number(process.env.VITEST_POOL_ID ?? 0) * 48 + (made++ % 24) * 2;
  const [gateway, address] = [`${range}.${last}`, `${range}.${last + 1}`];
  const link = `test${last}`;
  const child = spawn("unshare", ["--net", process.execPath, "-e", servers], {
    stdio: ["pipe", "pipe", "inherit", "ipc"],
  });
  await once(child.stdout, "data");
  const heard: string[] = [];
  createInterface({ input: child.stdout }).on("line", (line) => heard.push(line));

  const inside = (args: string[], input?: string) =>
    run("nsenter", [`--target=${child.pid}`, "--net", ...args], { input });
  await run("ip", ["-batch", "-"], {
    input: `link add ${link} type veth peer name eth0 netns ${child.pid}\naddress add ${gateway}/31 dev ${link}\nlink set ${link} up\n`,
  });
  await inside(
    ["ip", "-batch", "-"],
    `address add ${address}/31 dev eth0\nlink set eth0 up\nroute add default via ${gateway}\n`,
  );
  await inside(["nft", SILENCE]);

  async function close() {
    await run("ip", ["link", "delete", link]);
    child.stdin.end();
    await once(child, "exit");
  }
  return { address, gateway, child, heard, inside, close };
}
