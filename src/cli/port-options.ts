// The options that publish ports on the gateway.
import { type Command, InvalidArgumentError } from "commander";
import { PortAccess } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { PortOptions } from "../sdk/index.js";
import { UsageError } from "./failure.js";
import { each } from "./values.js";

export interface PortFlags {
  publish?: number[];
  public?: number[];
  private?: number[];
  unpublish?: (number | "all")[];
}

const ACCESS = [
  ["publish", PortAccess.UNSPECIFIED],
  ["public", PortAccess.PUBLIC],
  ["private", PortAccess.PRIVATE],
] as const;

export function withPortOptions(verb: Command): Command {
  return verb
    .option("-p, --publish <port>", "serve this port on the gateway; may be repeated", each(port))
    .option("--public <port>", "publish this port, and require no token", each(port))
    .option(
      "--private <port>",
      "publish this port, and require the token even on loopback",
      each(port),
    );
}

export function withUnpublishOption(verb: Command): Command {
  const portOrAll = (text: string) => (text.trim().toLowerCase() === "all" ? "all" : port(text));
  return verb.option("--unpublish <port|all>", "stop serving this port", each(portOrAll));
}

/** A port of an instance, also in Docker's form `80/tcp`. */
export function port(text: string): number {
  const [, host, inner, protocol = "tcp"] =
    /^(?:(.*):)?(\d+)(?:\/([a-z]+))?$/.exec(text.trim().toLowerCase()) ?? [];
  const number = Number(inner);
  if (!(number >= 1 && number <= 65535)) {
    throw new InvalidArgumentError("Give one port from 1 to 65535.");
  }
  if (protocol !== "tcp") throw new InvalidArgumentError("The gateway carries only TCP.");
  if (host === undefined) return number;
  throw new InvalidArgumentError(
    `The gateway routes by host name, and opens no port of the host. Give only the instance's port, ${number}; "barista url INSTANCE ${number}" then prints its address.`,
  );
}

/** The flags as changes to the ports that an instance, or a fork's parent, has. */
export function portOptions(flags: PortFlags) {
  const { unpublish = [] } = flags;
  const wanted = new Map<number, PortAccess>();
  for (const [flag, access] of ACCESS) {
    for (const port of flags[flag] ?? []) {
      if (unpublish.includes(port) || (wanted.get(port) ?? access) !== access) {
        throw new UsageError(`Port ${port} is given to options that disagree. Keep one of them.`);
      }
      wanted.set(port, access);
    }
  }
  const publish: PortOptions[] = [...wanted].map(([port, access]) => ({ port, access }));
  return {
    ports: unpublish.includes("all") ? [] : undefined,
    publish: publish.length > 0 ? publish : undefined,
    unpublish: flags.unpublish?.filter((port) => port !== "all"),
  };
}
