#!/usr/bin/env node
import { Command } from "commander";
import { messageOf } from "../core/errors.js";
import { addHostVerbs } from "./verbs/host.js";

const program = new Command("barista");
addHostVerbs(program);
await program.parseAsync().catch((error) => {
  console.error(`barista: ${messageOf(error)}`);
  process.exit(1);
});
