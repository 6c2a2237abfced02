import { parentPort, workerData } from "node:worker_threads";
import { messageOf } from "../core/errors.js";
import { required } from "../core/required.js";
import { openDatabase } from "./schema.js";
import { directWriter, type Write } from "./writer.js";

const port = required(parentPort ?? undefined, "the journal's port");
const writer = directWriter(openDatabase(workerData));

port.on("message", async (writes: Write[] | null) => {
  if (writes) {
    port.postMessage(await writer.apply(writes).catch(messageOf));
  } else {
    await writer.close();
    port.close();
  }
});
