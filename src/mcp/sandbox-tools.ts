import type { McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";
import { imageText } from "../core/texts.js";
import {
  type Instance,
  InstanceState,
  PortAccess,
  SnapshotOrigin,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Operation } from "../sdk/index.js";
import type { Sandboxes } from "./sandboxes.js";
import { addTool, SANDBOX } from "./tool.js";

const MAX_LISTED = 100;
const NAME = z
  .string()
  .optional()
  .describe("A name to use in place of the id: a-z, 0-9 and dashes.");

const withShortfall = (text: string, { degraded }: Operation) =>
  degraded ? `${text}\nNote: ${degraded}.` : text;

export function addSandboxTools(server: McpServer, sandboxes: Sandboxes): void {
  const { barista, settings } = sandboxes;

  addTool(
    server,
    "create_sandbox",
    {
      description: `Creates an isolated Linux sandbox, and returns its id. Its files and running processes last until you destroy it, however long you leave it. The default image is ${settings.image}.`,
      effect: "adds",
      input: {
        image: z.string().optional().describe("An OCI image, such as node:22."),
        template: z
          .string()
          .optional()
          .describe("A template that the operator has prepared, in place of an image."),
        name: NAME,
        memory_mib: z.number().int().min(128).optional().describe("The default is 1024."),
      },
    },
    async ({ image, template, name, memory_mib: memMib }, signal) => {
      if (image && template) throw new Error("Give either an image or a template.");
      const options = { ...sandboxes.ownership(), name, memMib, signal };
      if (
        template &&
        !(await barista.templates()).some((it) => it.name === template.trim().toLowerCase())
      ) {
        const names = (await barista.templates()).map((it) => it.name);
        throw new Error(
          `There is no template "${template}". ${names.length > 0 ? `Choose from: ${names.join(", ")}.` : "Give an image."}`,
        );
      }
      const { allowDomains } = settings;
      const making = template
        ? barista.runFrom(template, {
            ...options,
            ...(allowDomains.length > 0 && { allowDomains, resetAllowed: true }),
          })
        : barista.run(image ?? settings.image, { ...options, staysUp: true, allowDomains });
      // The model would never learn of one that is half made.
      const { id } = await making.catch(async (error) => {
        await barista
          .connect(options.instanceId)
          .then((box) => box.destroy())
          .catch(() => {});
        throw Object.assign(error, {
          message: error.message.replace(/\nThe instance is kept.*/, ""),
        });
      });
      return `Created the sandbox ${id}.`;
    },
  );

  async function describe(instance: Instance): Promise<string> {
    const { spec, policy, state, resources } = instance;
    const snapshots = await barista.snapshots({ instance: spec?.instanceId });
    const checkpoints = snapshots
      .filter(({ origin }) => origin !== SnapshotOrigin.PAUSE)
      .map((it) => it.name || it.snapshotId);
    return JSON.stringify({
      id: spec?.instanceId,
      name: policy?.name || undefined,
      image: imageText(instance),
      memory_mib: Number(resources?.memMib),
      failed: state === InstanceState.FAILED || undefined,
      checkpoints,
    });
  }

  addTool(
    server,
    "list_sandboxes",
    {
      description: "Lists your sandboxes with their checkpoints, the newest first.",
      effect: "reads",
      input: {},
    },
    async () => {
      const all = (await sandboxes.list()).reverse();
      const lines = await Promise.all(all.slice(0, MAX_LISTED).map(describe));
      if (all.length > MAX_LISTED)
        lines.push(
          `${all.length - MAX_LISTED} older ones are not shown, and still work by id or name.`,
        );
      return lines.join("\n") || "There are no sandboxes. Call create_sandbox.";
    },
  );

  addTool(
    server,
    "destroy_sandbox",
    {
      description: "Deletes a sandbox for good, with its files, its processes and its checkpoints.",
      effect: "destroys",
      input: { sandbox: SANDBOX },
    },
    async ({ sandbox }, signal) => {
      const { box } = await sandboxes.find(sandbox);
      return withShortfall(`Destroyed the sandbox ${box.id}.`, await box.destroy({ signal }));
    },
  );

  addTool(
    server,
    "get_port_url",
    {
      description:
        "Gives a private URL for an HTTP server in a sandbox. Whoever has the URL can open it. Start the server with run_command in the background.",
      effect: "adds",
      input: { sandbox: SANDBOX, port: z.number().int().min(1).max(65_535) },
    },
    async ({ sandbox, port }, signal) => {
      const { box, instance } = await sandboxes.find(sandbox);
      const ports = instance.policy?.ports ?? [];
      const published = ports.find((it) => it.port === port) ?? ports.find((it) => it.port === 0);
      if (!published) await box.update({ publish: [{ port, access: PortAccess.PRIVATE }], signal });
      const { url, token } = await box.endpoint(port, { signal });
      return published?.access === PortAccess.PUBLIC
        ? `${url}\nThe operator has made this port public, so it is open to everybody.`
        : `${url}/?barista_token=${token}`;
    },
  );

  addTool(
    server,
    "checkpoint",
    {
      description:
        "Saves a sandbox's files and running processes as they are now, in about a second. Take one before a risky step.",
      effect: "adds",
      input: { sandbox: SANDBOX, name: NAME },
    },
    async ({ sandbox, name }, signal) => {
      const saved = await (await sandboxes.find(sandbox)).box.createSnapshot({ name, signal });
      return withShortfall(`Saved the checkpoint ${name || saved.snapshotId}.`, saved);
    },
  );

  addTool(
    server,
    "rollback",
    {
      description:
        "Puts a sandbox's files and running processes back to one of its checkpoints. The state that this replaces becomes a checkpoint too.",
      effect: "destroys",
      input: { sandbox: SANDBOX, checkpoint: z.string().describe("The checkpoint's name or id.") },
    },
    async ({ sandbox, checkpoint }, signal) => {
      const done = await (await sandboxes.find(sandbox)).box.rollback(checkpoint, { signal });
      return withShortfall(`Rolled back. To undo that, roll back to ${done.snapshotId}.`, done);
    },
  );

  addTool(
    server,
    "fork",
    {
      description:
        "Creates an independent copy of a sandbox with its files and running processes, to try something without risk to the original.",
      effect: "adds",
      input: {
        sandbox: SANDBOX,
        checkpoint: z
          .string()
          .optional()
          .describe("Copies this checkpoint. The default is the present state."),
        name: NAME,
      },
    },
    async ({ sandbox, checkpoint, name }, signal) => {
      const { box } = await sandboxes.find(sandbox);
      const options = { ...sandboxes.ownership(), name, signal };
      const { id } = await (checkpoint
        ? barista.runFrom(`${box.id}/${checkpoint.trim()}`, options)
        : box.fork(options));
      return `Created the sandbox ${id}.`;
    },
  );
}
