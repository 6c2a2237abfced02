import { parentPort, workerData } from "node:worker_threads";
import { messageOf } from "../core/errors.js";
import { required } from "../core/required.js";
import { openDatabase } from "./schema.js";
import { directWriter, type WriterRequest } from "./writer.js";

const port = required(parentPort ?? undefined, "the journal's port");
const writer = directWriter(openDatabase(workerData));

port.on("message", async (request: WriterRequest) => {
  if (request === "close") return writer.close().then(() => port.close());
  const work = request === "emptyLog" ? writer.emptyLog() : writer.apply(request);
  port.postMessage(await work.catch(messageOf));
});
