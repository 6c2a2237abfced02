// The demo's workload, and the three small commands that talk to it from inside its sandbox.
import { once } from "node:events";
import { connect } from "node:net";
import { text } from "node:stream/consumers";
import { messageOf } from "../../core/errors.js";
import { ACP_SOCKET, RECONNECT_SOCKET } from "./sockets.js";

async function main([verb, host = "", port]: string[]): Promise<void> {
  switch (verb) {
    case "serve": {
      // Only the workload needs the ACP library, which takes a while to load.
      const { serveAgent } = await import("./acp-agent.js");
      return serveAgent(host, Number(port));
    }
    case "ready": {
      const socket = connect(ACP_SOCKET);
      await once(socket, "connect");
      socket.end();
      return;
    }
    case "bridge": {
      const socket = connect(ACP_SOCKET);
      process.stdin.pipe(socket).pipe(process.stdout);
      await once(socket, "close");
      process.stdin.destroy();
      return;
    }
    case "reconnect": {
      const failure = await text(connect(RECONNECT_SOCKET));
      if (failure) throw new Error(failure);
      return;
    }
    default:
      throw new Error("Usage: demo-agent serve HOST PORT | ready | bridge | reconnect");
  }
}

main(process.argv.slice(2)).catch((error) => {
  console.error(messageOf(error));
  process.exit(1);
});
