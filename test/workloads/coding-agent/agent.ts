// An ACP agent on stdin and stdout. It runs the tools that its model asks for: bash, and those of
// the MCP server that the client names.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { Readable, Writable } from "node:stream";
import { text } from "node:stream/consumers";
import { agent, methods, ndJsonStream, PROTOCOL_VERSION } from "@agentclientprotocol/sdk";
import { nextCall } from "./model.js";

async function bash(command: string, cwd: string) {
  const child = spawn("bash", ["-euo", "pipefail", "-c", `exec 2>&1; ${command}`], {
    cwd,
    stdio: ["ignore", "pipe", "inherit"],
  });
  const [output, [code]] = await Promise.all([text(child.stdout), once(child, "exit")]);
  return { output, failed: code !== 0 };
}

/** The agent makes one call at a time, so each line from the server answers the last request. */
async function connectMcp({ command, args }, cwd: string) {
  const server = spawn(command, args, { cwd, stdio: ["pipe", "pipe", "inherit"] });
  const replies = createInterface({ input: server.stdout })[Symbol.asyncIterator]();
  process.stdin.on("end", () => server.stdin.end());
  const send = (message) =>
    server.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);
  let id = 0;
  async function request(method, params) {
    send({ id: ++id, method, params });
    const reply = JSON.parse((await replies.next()).value);
    if (reply.id !== id || reply.error) throw new Error(`MCP said ${JSON.stringify(reply)}`);
    return reply.result;
  }

  const clientInfo = { name: "coding-agent", version: "1" };
  await request("initialize", { protocolVersion: "2025-06-18", capabilities: {}, clientInfo });
  send({ method: "notifications/initialized" });
  return async (name, input) => {
    const { content, isError } = await request("tools/call", { name, arguments: input });
    return { output: content[0].text, failed: isError };
  };
}

const sessionId = "the-session";
const options = [{ optionId: "allow", name: "Allow", kind: "allow_once" as const }];
let runTool: (name: string, input) => Promise<{ output: string; failed: boolean }>;

agent({ name: "coding-agent" })
  .onRequest(methods.agent.initialize, () => ({ protocolVersion: PROTOCOL_VERSION }))
  .onRequest(methods.agent.session.new, async ({ params: { cwd, mcpServers } }) => {
    const callMcp = await connectMcp(mcpServers[0], cwd);
    runTool = (name, input) => (name === "bash" ? bash(input.command, cwd) : callMcp(name, input));
    return { sessionId };
  })
  .onRequest(methods.agent.session.prompt, async ({ params: { prompt }, client }) => {
    const task = prompt[0].text;
    const results = [];
    for (let call = nextCall(task, results); call; call = nextCall(task, results)) {
      const toolCall = { toolCallId: `${task} ${results.length}`, title: call.title };
      await client.request(methods.client.session.requestPermission, {
        sessionId,
        toolCall,
        options,
      });
      const result = await runTool(call.tool, call.input);
      results.push(result);
      const status = result.failed ? "failed" : "completed";
      await client.notify(methods.client.session.update, {
        sessionId,
        update: { sessionUpdate: "tool_call", ...toolCall, status, rawOutput: result.output },
      });
    }
    return { stopReason: "end_turn" };
  })
  .connect(ndJsonStream(Writable.toWeb(process.stdout), Readable.toWeb(process.stdin)));
