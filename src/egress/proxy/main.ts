// The egress proxy applies the rules by name, and puts secrets into requests. It outlives its node, so that
// a restart cuts no stream. It reads its settings from stdin, and prints a line once its socket is there.
import { once } from "node:events";
import { createServer } from "node:http2";
import { buffer } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { fromBinary } from "@bufbuild/protobuf";
import { connectNodeAdapter } from "@connectrpc/connect-node";
import { SESSION_MEMORY_MB } from "../../core/http2.js";
import {
  Proxy as ProxyService,
  ProxySettingsSchema,
} from "../../gen/barista/egress/v1/egress_pb.js";
import { linksNamed } from "../../network/links.js";
import { openProxy } from "./proxy.js";

/** No distribution gives this user id out, and those of microVMs lie above it. */
const OWN_USER = 0x6fff_ffff;
const CHECK_GAP_MS = 1000;

process.title = "barista-egress";
process.stdout.on("error", () => {});
const settings = fromBinary(ProxySettingsSchema, await buffer(process.stdin));
const proxy = await openProxy(settings);
const { guests } = proxy;
let stage: "new" | "listening" | "retired" = "new";

const handler = connectNodeAdapter({
  routes: (router) =>
    router.service(ProxyService, {
      configure: ({ instances }) => guests.configure(instances).then(() => ({})),
      async listen() {
        if (stage === "listening") return {};
        if (stage === "retired") throw new Error("The proxy has retired.");
        await proxy.listen();
        // From here on it reads what guests send, and needs no privilege.
        process.setgroups?.([]);
        process.setgid?.(OWN_USER);
        process.setuid?.(OWN_USER);
        stage = "listening";
        return {};
      },
      async retire() {
        const wasListening = stage === "listening";
        stage = "retired";
        if (wasListening) await proxy.stopListening();
        return {};
      },
      cut({ instanceId, beforeNs }) {
        guests.cut(instanceId, beforeNs);
        return {};
      },
      listConnections: ({ instanceId }) => ({ destinations: guests.destinationsOf(instanceId) }),
    }),
});
let nodes = 0;
const control = createServer({ maxSessionMemory: SESSION_MEMORY_MB }, handler).on(
  "session",
  (session) => {
    nodes++;
    session.once("close", () => nodes--);
  },
);
await once(control.listen(settings.socketPath), "listening");
// What one guest's connection runs into must not end those of all others.
process.on("uncaughtException", () => {});
process.stdout.write("\n");

async function isNeeded(): Promise<boolean> {
  if (stage === "retired") return guests.countConnections() > 0;
  return nodes > 0 || (await linksNamed(settings.linkPrefix)).length > 0;
}

await Promise.race([once(control, "session"), setTimeout(60 * CHECK_GAP_MS)]);
while (await isNeeded()) await setTimeout(CHECK_GAP_MS);
process.exit();
