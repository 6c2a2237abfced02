// The doctor's node has a network of its own, from which the host's resolvers cannot be reached. So
// its guest's DNS queries are relayed to the doctor's first process, which is on the host's network.
import type { ChildProcess } from "node:child_process";
import { createSocket, type Socket } from "node:dgram";
import { once } from "node:events";
import { askResolvers, hostResolvers } from "../network/resolvers.js";
import type { InstanceHandle } from "../sdk/index.js";

export const PRIVATE_RESOLVER = "127.0.0.1";
/** A resolver can answer for this name without the internet. "No such name" is an answer too. */
const NAME = "localhost";
const LOOK_UP = `new dns.Resolver({ timeout: 15000, tries: 2 })
  .resolve4("${NAME}", (error) => process.stdout.write(error?.code ?? "found"))`;

/** A query or its answer, with the port that asked. */
interface Datagram {
  bytes: number[];
  port: number;
}

/** The half on the host's network. */
export function answerFromHost(child: ChildProcess): void {
  child.on("message", async ({ bytes, port }: Datagram) => {
    const answer = await askResolvers(Buffer.from(bytes), await hostResolvers());
    child.send({ bytes: [...answer], port } satisfies Datagram, () => {});
  });
}

/** The half on the private network. */
export async function startPrivateResolver(): Promise<Socket> {
  const socket = createSocket("udp4").on("message", (question, { port }) => {
    process.send?.({ bytes: [...question], port } satisfies Datagram, undefined, {}, () => {});
  });
  const answer = ({ bytes, port }: Datagram) =>
    socket.send(Buffer.from(bytes), port, PRIVATE_RESOLVER);
  process.on("message", answer);
  socket.once("close", () => process.off("message", answer));
  await once(socket.bind(53, PRIVATE_RESOLVER), "listening");
  return socket;
}

/** Looks a name up in a guest, and says what came of it. A host needs no DNS, but a guest must reach what it has. */
export async function lookUp(instance: InstanceHandle): Promise<string> {
  const { stdout, stderr } = await instance.exec(["/usr/bin/node", "-e", LOOK_UP]);
  const resolvers = (await hostResolvers()).join(", ");
  if (["found", "ENOTFOUND", "ENODATA"].includes(stdout)) {
    return `a guest looked up "${NAME}" through ${resolvers}`;
  }
  if (stdout !== "ESERVFAIL") throw new Error(`A guest got no answer: ${stdout || stderr}`);
  return `a guest's question reached the host, but the host itself gets no answer from ${resolvers}`;
}
