import { randomUUID } from "node:crypto";
import { createServer } from "node:net";
import { Duplex } from "node:stream";
import {
  type AgentApp,
  agent,
  methods,
  ndJsonStream,
  PROTOCOL_VERSION,
  RequestError,
} from "@agentclientprotocol/sdk";
import { messageOf } from "../../core/errors.js";
import { ProviderLink, type Turn } from "./provider-link.js";
import { ACP_SOCKET, RECONNECT_SOCKET } from "./sockets.js";

/** Serves an ACP agent whose conversations outlive its clients, and exist only in its memory. */
export async function serveAgent(providerHost: string, providerPort: number): Promise<void> {
  const provider = new ProviderLink(providerHost, providerPort);
  await provider.dial();
  const app = createAgent(provider);

  createServer((socket) => {
    socket.on("error", () => {});
    provider.dial().then(
      () => socket.end(),
      (error) => socket.end(messageOf(error)),
    );
  }).listen(RECONNECT_SOCKET);

  createServer((socket) => {
    const { readable, writable } = Duplex.toWeb(socket);
    app.connect(ndJsonStream(writable, readable));
  }).listen(ACP_SOCKET);
}

function createAgent(provider: ProviderLink): AgentApp {
  const conversations = new Map<string, Turn[]>();
  const conversationOf = (sessionId: string): Turn[] => {
    const conversation = conversations.get(sessionId);
    if (!conversation) throw RequestError.resourceNotFound(`session ${sessionId}`);
    return conversation;
  };

  return agent({ name: "barista-demo-agent" })
    .onRequest(methods.agent.initialize, () => ({
      protocolVersion: PROTOCOL_VERSION,
      agentCapabilities: { sessionCapabilities: { resume: {} } },
    }))
    .onRequest(methods.agent.session.new, () => {
      const sessionId = randomUUID();
      conversations.set(sessionId, []);
      return { sessionId };
    })
    .onRequest(methods.agent.session.resume, ({ params }) => {
      conversationOf(params.sessionId);
      return {};
    })
    .onRequest(methods.agent.session.prompt, async ({ params: { sessionId, prompt }, client }) => {
      const conversation = conversationOf(sessionId);
      const said = prompt.flatMap((block) => (block.type === "text" ? block.text : []));
      const question: Turn = { role: "user", text: said.join("\n") };
      const text = await provider.complete([...conversation, question]).catch((error) => {
        throw RequestError.internalError(undefined, messageOf(error));
      });
      conversation.push(question, { role: "agent", text });
      await client.notify(methods.client.session.update, {
        sessionId,
        update: { sessionUpdate: "agent_message_chunk", content: { type: "text", text } },
      });
      return { stopReason: "end_turn" };
    });
}
