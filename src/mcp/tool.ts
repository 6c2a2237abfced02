import type { McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

export const SANDBOX = z.string().describe("The sandbox's id or name.");

/** What a tool does to what is there. A client asks its user before it calls one that destroys. */
const EFFECTS = {
  reads: { readOnlyHint: true },
  adds: { readOnlyHint: false, destructiveHint: false },
  destroys: { readOnlyHint: false, destructiveHint: true },
};

/** The node's own advice names commands, which a model does not have. */
const ADVICE: Partial<Record<ErrorReason, string>> = {
  [ErrorReason.RESOURCES_EXHAUSTED]:
    "You can destroy a sandbox that you no longer need, or ask for less.",
  [ErrorReason.TEMPLATE_NOT_FOUND]:
    "Check the image's name, or leave it out for the default image.",
  [ErrorReason.SNAPSHOT_INVALIDATED]: "list_sandboxes shows each sandbox's checkpoints.",
  [ErrorReason.GUEST_UNREACHABLE]:
    "Try again. If it stays so, roll back to a checkpoint or create a new sandbox.",
  [ErrorReason.CAPABILITY_MISSING]: "Only the operator can change that, so tell the user.",
};

export function addTool<Shape extends z.ZodRawShape>(
  server: McpServer,
  name: string,
  {
    description,
    effect,
    input,
  }: { description: string; effect: keyof typeof EFFECTS; input: Shape },
  run: (input: z.infer<z.ZodObject<Shape>>, signal: AbortSignal) => Promise<string>,
): void {
  const inputSchema: z.ZodObject = z.strictObject(input);
  server.registerTool(
    name,
    { description, inputSchema, annotations: EFFECTS[effect] },
    async (given, { mcpReq }) => {
      try {
        return {
          content: [
            { type: "text", text: await run(given as z.infer<z.ZodObject<Shape>>, mcpReq.signal) },
          ],
        };
      } catch (caught) {
        const { message, reason } = BaristaError.from(caught);
        return {
          isError: true,
          content: [{ type: "text", text: [message, ADVICE[reason]].filter(Boolean).join("\n") }],
        };
      }
    },
  );
}
