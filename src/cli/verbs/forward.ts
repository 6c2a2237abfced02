import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { pipeline } from "node:stream/promises";
import { type Command, InvalidArgumentError } from "commander";
import { messageOf } from "../../core/errors.js";
import type { InstanceHandle } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { port } from "../port-options.js";
import { each, wholeNumber, word } from "../values.js";

interface Route {
  local: number;
  remote: number;
}

function route(text: string): Route {
  const [first = "", second = first, more] = text.split(":");
  if (more !== undefined) throw new InvalidArgumentError("Give PORT or LOCAL:PORT.");
  return { local: wholeNumber(0, 65_535)(first), remote: port(second) };
}

export function addForwardVerb(program: Command, context: Context): void {
  program
    .command("forward")
    .description(
      "carry TCP from this machine's loopback to ports of an instance, which each connection wakes",
    )
    .argument("<instance>", "an id or a name", word)
    .argument(
      "[ports...]",
      "PORT, or LOCAL:PORT, where a LOCAL of 0 takes any that is free",
      each(route),
    )
    .option("--stdio <port>", "carry one connection on stdin and stdout instead", port)
    .action(async (idOrName: string, routes: Route[], { stdio }: { stdio?: number }) => {
      if ((stdio === undefined) === (routes.length === 0))
        throw new UsageError("Give either ports, such as 5432, or --stdio PORT.");
      const instance = await context.instance(idOrName);
      if (stdio !== undefined) return carryStdio(instance, stdio);
      const servers = [];
      try {
        for (const it of routes) servers.push(await listen(context, instance, it));
      } catch (error) {
        for (const server of servers) server.close();
        throw error;
      }
    });
}

async function carryStdio(instance: InstanceHandle, remote: number): Promise<void> {
  const socket = await instance.dial(remote);
  process.stdin.pipe(socket);
  await pipeline(socket, process.stdout, { end: false }).finally(() => {
    process.stdin.destroy();
    socket.destroy();
  });
}

async function listen(context: Context, instance: InstanceHandle, { local, remote }: Route) {
  const server = createServer({ allowHalfOpen: true, noDelay: true }, async (client) => {
    client.on("error", () => {});
    try {
      const socket = await instance.dial(remote);
      if (client.destroyed) return void socket.destroy();
      client.once("close", () => client.readableEnded || socket.destroy());
      client.pipe(socket).pipe(client);
      await once(socket, "close");
      client.destroySoon();
    } catch (error) {
      context.note(messageOf(error));
      // A plain close would look like the end of the answer.
      if (!client.destroyed) client.resetAndDestroy();
    }
  });
  await once(server.listen(local, "127.0.0.1"), "listening").catch((error) => {
    throw new Error(
      `Cannot listen on port ${local} (${messageOf(error)}). Give another, as in 0:${remote}.`,
    );
  });
  const address = `127.0.0.1:${(server.address() as AddressInfo).port}`;
  context.print({ address, port: remote }, `Forwarding ${address} to port ${remote}`);
  return server;
}
