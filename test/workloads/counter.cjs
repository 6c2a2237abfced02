// Has a secret and two counts in memory. It tells one to a witness all the time, and answers each request with the other.
const secret = require("node:crypto").randomBytes(8).toString("hex");
const [host, port] = process.env.WITNESS.split(":");
const socket = require("node:dgram").createSocket("udp4");
let [ticks, requests] = [0, 0];

setInterval(() => socket.send(`${secret} ${++ticks}`, port, host, () => {}), 100);
require("node:http")
  .createServer(({ headers }, response) =>
    response.end(JSON.stringify({ secret, count: ++requests, headers })),
  )
  .listen(8000, () => require("node:fs").writeFileSync("/tmp/ready", ""));
