import { Readable, Writable } from "node:stream";
import { text } from "node:stream/consumers";
import {
  client,
  methods,
  type NewSessionRequest,
  ndJsonStream,
  PROTOCOL_VERSION,
} from "@agentclientprotocol/sdk";
import { messageOf } from "../core/errors.js";
import type { InstanceHandle } from "../sdk/index.js";
import { agentCommand } from "./agent-image.js";

/** Under an emulator, starting one program can take most of a minute. */
const TURN_TIMEOUT_MS = 300_000;

export interface Answer {
  sessionId: string;
  text: string;
}

/**
 * Takes one turn with the agent, in the session that is given or else in a new one. Each turn is a
 * new ACP client on a new Exec, so only the workload can carry anything from one to the next.
 */
export async function ask(
  instance: InstanceHandle,
  prompt: string,
  earlierSessionId?: string,
): Promise<Answer> {
  const signal = AbortSignal.timeout(TURN_TIMEOUT_MS);
  // A temporary node that has died is never restarted, so the wait to reattach is short.
  const bridge = await instance.spawn(agentCommand("bridge"), { signal, reattachTimeoutMs: 2000 });
  const stderr = text(bridge.stderr);
  const stream = ndJsonStream(Writable.toWeb(bridge.stdin), Readable.toWeb(bridge.stdout));

  let reply = "";
  const app = client({ name: "barista-demo" }).onNotification(
    methods.client.session.update,
    ({ params: { update } }) => {
      if (update.sessionUpdate !== "agent_message_chunk" || update.content.type !== "text") return;
      reply += update.content.text;
    },
  );
  const turn = app.connectWith(stream, async (agent) => {
    await agent.request(methods.agent.initialize, { protocolVersion: PROTOCOL_VERSION });
    const place: NewSessionRequest = { cwd: "/", mcpServers: [] };
    const sessionId =
      earlierSessionId ?? (await agent.request(methods.agent.session.new, place)).sessionId;
    if (earlierSessionId)
      await agent.request(methods.agent.session.resume, { ...place, sessionId });
    await agent.request(methods.agent.session.prompt, {
      sessionId,
      prompt: [{ type: "text", text: prompt }],
    });
    return sessionId;
  });

  try {
    return { sessionId: await turn, text: reply };
  } catch (cause) {
    bridge.stdin.end();
    const why = await bridge.wait().then(() => stderr, messageOf);
    throw new Error(`The agent did not answer: ${why.trim() || messageOf(cause)}`, { cause });
  } finally {
    // The bridge is gone before the next pause, so that only the workload is saved.
    bridge.stdin.end();
    await bridge.wait().catch(() => {});
  }
}
