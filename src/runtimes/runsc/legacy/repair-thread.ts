import { parentPort } from "node:worker_threads";
import { messageOf } from "../../../core/errors.js";
import { repairImage, type Verdict } from "./repair.js";

export type RepairReply = { verdict: Verdict } | { failure: string };

parentPort?.on("message", (path: string) => {
  try {
    parentPort?.postMessage({ verdict: repairImage(path) } satisfies RepairReply);
  } catch (error) {
    parentPort?.postMessage({ failure: messageOf(error) } satisfies RepairReply);
  }
});
