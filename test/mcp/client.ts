import { Client, type Transport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { expect, onTestFinished } from "vitest";
import { CLI } from "../support/node.js";

export function onStdio(socket: string, args: string[] = [], command = [process.execPath, CLI]) {
  return new StdioClientTransport({
    command: command[0],
    args: [...command.slice(1), "--node", socket, "mcp", ...args],
  });
}

/** The official client. `call` gives a tool's text, and `refusal` that of a tool which has failed. */
export async function modelOver(transport: Transport) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(transport);
  onTestFinished(() => client.close());
  const calling =
    (isError: boolean) =>
    async (name: string, given: object = {}) => {
      const result = await client.callTool({ name, arguments: { ...given } }, { timeout: 240_000 });
      const text: string = result.content[0].text;
      expect(!!result.isError, text).toBe(isError);
      return text;
    };
  return { client, call: calling(false), refusal: calling(true) };
}
