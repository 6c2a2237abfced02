import { readFile } from "node:fs/promises";
import { Readable, Writable } from "node:stream";
import { fileURLToPath } from "node:url";
import { client, methods, ndJsonStream, PROTOCOL_VERSION } from "@agentclientprotocol/sdk";
import { build } from "esbuild";
import { Barista } from "../../src/sdk/index.js";
import { TASKS } from "../workloads/coding-agent/model.js";
import { debianImage } from "./debian-image.js";
import type { TestNode } from "./node.js";

export const AGENT_COMMAND = ["node", "/opt/agent.cjs"];
const MCP_SERVER = { name: "workbench", command: "python3", args: ["/opt/mcp-server.py"], env: [] };

const source = (name) =>
  fileURLToPath(new URL(`../workloads/coding-agent/${name}`, import.meta.url));

/** What the Debian image needs added in order to run the agent, by path. */
export async function agentFiles() {
  const { outputFiles } = await build({
    entryPoints: [source("agent.ts")],
    bundle: true,
    platform: "node",
    target: "node18",
    write: false,
  });
  return {
    "/opt/agent.cjs": outputFiles[0].text,
    "/opt/mcp-server.py": await readFile(source("mcp-server.py"), "utf8"),
  };
}

/** A running instance of the Debian image, which has the agent's files. */
export async function agentInstance(node: TestNode) {
  const options = { vcpu: 2, memMib: 1024, diskMib: 256 };
  await node.seed(debianImage());
  const instance = await new Barista({ node: node.socket }).run(debianImage(), options);
  for (const [path, content] of Object.entries(await agentFiles())) {
    await instance.files.writeFile(path, content);
  }
  return instance;
}

export interface Watcher {
  /** Runs when the agent asks leave for a tool call, which it gets once this resolves. */
  beforeCall?(title: string): Promise<void>;
  afterCall?(title: string): void;
  /** Wraps the agent's start, and then each task. */
  aroundTask?(task: string, work: () => Promise<unknown>): Promise<unknown>;
}

/** Gives the agent every task over ACP, ends its input, and returns what its tool calls printed. */
export async function workThroughTasks(
  { stdin, stdout }: { stdin: Writable; stdout: Readable },
  { beforeCall, afterCall, aroundTask = (_, work) => work() }: Watcher = {},
) {
  const calls: { title: string; status: string; output: string }[] = [];
  const app = client({ name: "barista-test" })
    .onRequest(methods.client.session.requestPermission, async ({ params }) => {
      await beforeCall?.(params.toolCall.title);
      return { outcome: { outcome: "selected", optionId: "allow" } };
    })
    .onNotification(methods.client.session.update, ({ params: { update } }) => {
      calls.push({ title: update.title, status: update.status, output: update.rawOutput });
      afterCall?.(update.title);
    });

  const stream = ndJsonStream(Writable.toWeb(stdin), Readable.toWeb(stdout));
  await app.connectWith(stream, async (agent) => {
    const { sessionId } = await aroundTask("Start the agent", async () => {
      await agent.request(methods.agent.initialize, { protocolVersion: PROTOCOL_VERSION });
      return agent.request(methods.agent.session.new, { cwd: "/mnt", mcpServers: [MCP_SERVER] });
    });
    for (const text of Object.keys(TASKS)) {
      const prompt = [{ type: "text" as const, text }];
      await aroundTask(text, () =>
        agent.request(methods.agent.session.prompt, { sessionId, prompt }),
      );
    }
  });
  stdin.end();
  return calls;
}
