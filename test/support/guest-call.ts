import { ConnectError } from "@connectrpc/connect";
import { openGuestChannel } from "../../src/channel/guest-channel.js";
import { GUEST_PORT } from "../../src/core/guest-layout.js";
import { connectToAgent } from "../../src/runtimes/connect.js";

/** Calls the agent at an address with this token, and gives "ok" or the status of its refusal. */
export async function askAgent(address: string, token: string) {
  const channel = openGuestChannel({
    token,
    connect: (signal) => connectToAgent({ address, bootstrap: { port: GUEST_PORT } }, signal),
    isAlive: async () => true,
  });
  return channel.client
    .health({})
    .then(
      () => "ok",
      (error) => ConnectError.from(error).code,
    )
    .finally(channel.close);
}
