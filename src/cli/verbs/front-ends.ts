import type { Command } from "commander";
import type { Context } from "../context.js";
import { duration } from "../times.js";
import { each, word } from "../values.js";

const DEFAULT_TTL_SECONDS = 300;

export function addFrontEndVerbs(program: Command, context: Context): void {
  program
    .command("console")
    .description("print a link that signs one browser in to the web console")
    .action(async () => {
      const url = await (await context.client()).consoleLink();
      context.print({ url }, url);
    });

  program
    .command("mcp")
    .description("give a model sandboxes, as an MCP server on stdio or on HTTP")
    .option(
      "--image <image>",
      "the image of a sandbox for which the model names none",
      word,
      "python:3.13-slim",
    )
    .option(
      "--ttl <duration>",
      "how long a sandbox is idle before it pauses, or none (default: 5m)",
      duration,
    )
    .option(
      "--allow-domain <name>",
      "let new sandboxes reach only this name; may be repeated",
      each(word),
    )
    .option("--scope <name>", "servers with the same scope share their sandboxes", word, "default")
    .option("--all", "reach every instance of the project, and not only those of the scope", false)
    .option(
      "--listen <address>",
      "serve streamable HTTP at HOST:PORT, to the holders of keys (default: stdio)",
    )
    .option("--tls-cert <file>", "the PEM certificate for an address beyond loopback")
    .option("--tls-key <file>", "the PEM key of that certificate")
    .action(
      async ({
        image,
        scope,
        all,
        ttl = DEFAULT_TTL_SECONDS,
        allowDomain = [],
        listen,
        tlsCert,
        tlsKey,
      }) => {
        const { serveOnHttp, serveOnStdio } = await import("../../mcp/server.js");
        const settings = {
          image,
          scope,
          all,
          ttlSeconds: ttl,
          allowDomains: allowDomain,
          version: program.version() ?? "",
        };
        if (!listen)
          return serveOnStdio(await context.client(undefined, { confined: true }), settings);
        const clientWith = (token: string) => context.client(undefined, { token, confined: true });
        console.log(
          `LISTENING ${await serveOnHttp(clientWith, settings, { listen, tlsCert, tlsKey })}`,
        );
      },
    );
}
