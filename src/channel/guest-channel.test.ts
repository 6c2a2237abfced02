import { once } from "node:events";
import { createServer } from "node:http2";
import { type AddressInfo, connect } from "node:net";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { connectNodeAdapter } from "@connectrpc/connect-node";
import { expect, onTestFinished, test } from "vitest";
import { GuestAgent } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { MakeDirectoryResponseSchema as Reply } from "../gen/barista/types/v1alpha1/types_pb.js";
import { openGuestChannel } from "./guest-channel.js";

test("a reply loses the fields that the contract does not have", async () => {
  const [created, unknownField] = [
    [0x08, 1],
    [0x10, 7],
  ];
  const makeDirectory = () => fromBinary(Reply, Uint8Array.of(...created, ...unknownField));
  const server = createServer(
    connectNodeAdapter({ routes: (router) => router.service(GuestAgent, { makeDirectory }) }),
  );
  await once(server.listen(0, "127.0.0.1"), "listening");
  const channel = openGuestChannel({
    token: "token",
    connect: async () => connect((server.address() as AddressInfo).port, "127.0.0.1"),
    isAlive: async () => true,
  });
  onTestFinished(() => {
    channel.close();
    server.close();
  });
  expect([...toBinary(Reply, await channel.client.makeDirectory({}))]).toEqual(created);
});

test("a guest that refuses connections is tried until its sandbox ends", async () => {
  let attempts = 0;
  const channel = openGuestChannel({
    token: "token",
    async connect() {
      attempts++;
      throw Object.assign(new Error("refused"), { code: "ECONNREFUSED" });
    },
    isAlive: async () => attempts < 15,
  });
  await expect(channel.connected()).rejects.toThrow("The sandbox has ended.");
  expect(attempts).toBeGreaterThanOrEqual(15);
});
