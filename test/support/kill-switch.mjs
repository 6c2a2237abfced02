// Loaded into a real node with --import. If the file that KILL_SWITCH names holds a moment, such as
// "after pause save", the node kills itself then. "After" comes before the step is journaled. Within
// a step, the moments are the changes to the page store, such as "before placing pack",
// "marking memory" as used, the notes that a runtime makes around a freeze or a thaw, and the
// requests to a bucket, such as "after PUT claims".
import fs, { existsSync, readFileSync, unlinkSync } from "node:fs";
import http from "node:http";
import { syncBuiltinESMExports } from "node:module";
import { wrapSteps } from "./wrap-steps.mjs";

function dieIfAsked(moment) {
  const path = process.env.KILL_SWITCH;
  if (!existsSync(path) || readFileSync(path, "utf8") !== moment) return;
  unlinkSync(path);
  process.kill(process.pid, "SIGKILL");
}

/** Puts moments around those calls of a function whose last path fits. */
function surround(owner, name, change, pattern) {
  const original = owner[name];
  owner[name] = (...args) => {
    const path = args.findLast((arg) => typeof arg === "string" && arg !== "");
    if (!pattern.test(path)) return original(...args);
    dieIfAsked(`before ${change}`);
    const after = () => dieIfAsked(`after ${change}`);
    return original(...args)?.then(after) ?? after();
  };
}

const PACK = /\/pages\/[\da-f-]+\.pack1$/;
surround(fs, "renameSync", "placing pack", PACK);
surround(fs, "rmSync", "removing pack", PACK);
surround(fs.promises, "rename", "placing recipe", /\.recipe$/);
surround(fs.promises, "rename", "placing expansion", /\/memory\/pages\.img$/);
surround(fs.promises, "writeFile", "marking memory", /\/memory\/used$/);
surround(fs, "rmSync", "leaving standby", /\/standby-1$/);
surround(fs, "writeFileSync", "announcing a call", /\/frozen-1$/);
surround(fs, "writeFileSync", "noting the freeze", /^frozen$/);
surround(fs, "rmSync", "noting the thaw", /\/frozen-1$/);
syncBuiltinESMExports();

const { request } = http;
http.request = (url, options, ...rest) => {
  if (!(url instanceof URL)) return request(url, options, ...rest);
  const moment = `${options.method} ${/\/(objects|hints|claims|heads\/0|marks)/.exec(url)?.[1].replace("/0", "")}`;
  dieIfAsked(`before ${moment}`);
  return request(url, options, ...rest).prependListener("response", () =>
    dieIfAsked(`after ${moment}`),
  );
};

await wrapSteps(async (name, _, original) => {
  dieIfAsked(`before ${name}`);
  await original();
  dieIfAsked(`after ${name}`);
});
