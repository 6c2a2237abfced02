import { createRequire } from "node:module";
import { Command } from "commander";
import { DEFAULT_SOCKET } from "../core/address.js";
import { Context, type GlobalFlags } from "./context.js";
import { addAcpVerb } from "./verbs/acp.js";
import { addBuildVerbs } from "./verbs/build.js";
import { addCapsuleVerbs } from "./verbs/capsules.js";
import { addCommandVerbs } from "./verbs/commands.js";
import { addCopyVerb } from "./verbs/copy.js";
import { addCreateVerbs } from "./verbs/create.js";
import { addEgressVerbs } from "./verbs/egress.js";
import { addFleetVerbs } from "./verbs/fleet.js";
import { addForkVerb } from "./verbs/fork.js";
import { addForwardVerb } from "./verbs/forward.js";
import { addFrontEndVerbs } from "./verbs/front-ends.js";
import { addHostVerbs } from "./verbs/host.js";
import { addImageVerbs } from "./verbs/images.js";
import { addInspectVerbs } from "./verbs/inspect.js";
import { addLifecycleVerbs } from "./verbs/lifecycle.js";
import { addLoginVerbs } from "./verbs/login.js";
import { addNodeVerbs } from "./verbs/node.js";
import { addProcessVerbs } from "./verbs/processes.js";
import { addProjectVerbs } from "./verbs/projects.js";
import { addPythonStubsVerb } from "./verbs/python-stubs.js";
import { addSnapshotVerbs } from "./verbs/snapshots.js";
import { addSshVerbs } from "./verbs/ssh.js";
import { addTemplateVerbs } from "./verbs/templates.js";
import { addVolumeVerbs } from "./verbs/volumes.js";
import { addWakingVerbs } from "./verbs/waking.js";

const { version, description } = createRequire(import.meta.url)("../../package.json");

export function createProgram(): { program: Command; flags: GlobalFlags } {
  const flags: GlobalFlags = { json: false };
  const context = new Context(flags);
  const program = new Command("barista")
    .description(description)
    .version(version)
    .enablePositionalOptions()
    .configureHelp({ subcommandTerm: (verb) => verb.name() })
    .showHelpAfterError("Add --help to see the usage.")
    .exitOverride();

  addHostVerbs(program.commandsGroup("The host:"), context);
  addNodeVerbs(program.commandsGroup("The node:"), context);
  addImageVerbs(program.commandsGroup("Images:"), context);
  addBuildVerbs(program, context);
  addCreateVerbs(program.commandsGroup("Instances:"), context);
  addForkVerb(program, context);
  addLifecycleVerbs(program, context);
  addWakingVerbs(program.commandsGroup("Sleeping and waking:"), context);
  addSnapshotVerbs(program.commandsGroup("Snapshots and templates:"), context);
  addTemplateVerbs(program, context);
  addCapsuleVerbs(program.commandsGroup("Backups and several nodes:"), context);
  addFleetVerbs(program, context);
  addVolumeVerbs(program.commandsGroup("Volumes:"), context);
  addCommandVerbs(program.commandsGroup("Inside an instance:"), context);
  addProcessVerbs(program, context);
  addCopyVerb(program, context);
  addSshVerbs(program, context);
  addForwardVerb(program, context);
  addAcpVerb(program, context);
  addEgressVerbs(program.commandsGroup("Network and secrets:"), context);
  addProjectVerbs(program.commandsGroup("Projects and keys:"), context);
  addLoginVerbs(program, context);
  addFrontEndVerbs(program.commandsGroup("For browsers and models:"), context);
  addInspectVerbs(program.commandsGroup("Inspecting:"), context);
  addPythonStubsVerb(program.commandsGroup("For programmers:"), context);
  program.helpCommand(true);
  addGlobalOptions(program, flags);
  return { program, flags };
}

/**
 * Every verb declares the global options itself. Were only the program to declare them, it would
 * also take them from among the arguments of a command that is meant for an instance.
 */
function addGlobalOptions(command: Command, flags: GlobalFlags): void {
  command
    .optionsGroup("Global options:")
    .option(
      "--node <address>",
      `PATH or HOST:PORT (default: $BARISTA_NODE, the saved login, or ${DEFAULT_SOCKET})`,
    )
    .option(
      "--token-file <file>",
      "a file with the key or the token that TCP needs (default: $BARISTA_TOKEN)",
    )
    .option(
      "--ca-file <file>",
      "the CA certificate of a node on TLS (default: $BARISTA_CA_FILE, or the public CAs)",
    )
    .option(
      "--project <name>",
      "for an administrator, the one project to act in (default: $BARISTA_PROJECT)",
    )
    .option("--json", "print JSON")
    .option("--strict", "fail if an instance is busy or already in the state that is asked for")
    .on("option:strict", () => Object.assign(flags, { strict: true }))
    .on("option:node", (node) => Object.assign(flags, { node }))
    .on("option:token-file", (tokenFile) => Object.assign(flags, { tokenFile }))
    .on("option:ca-file", (caFile) => Object.assign(flags, { caFile }))
    .on("option:project", (project) => Object.assign(flags, { project }))
    .on("option:json", () => Object.assign(flags, { json: true }));
  for (const verb of command.commands) addGlobalOptions(verb, flags);
}
