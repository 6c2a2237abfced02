import { expect, test } from "vitest";
import { checkStoreOptions } from "./store-options.js";

const FLEET = {
  store: "s3://sessions",
  etcd: ["https://etcd.test:2379"],
  advertise: "10.0.0.5:7071",
};

test.each([
  [{ storeTakeover: true }, "needs --store"],
  [{ store: FLEET.store, etcdCert: "cert.pem" }, "need --etcd"],
  [{ store: FLEET.store, lostAfter: 30 }, "need --etcd"],
  [{ ...FLEET, lostAfter: 0 }, "needs a time"],
  [{ ...FLEET, advertise: undefined }, "together"],
  [{ ...FLEET, advertise: "0.0.0.0:7071" }, "other nodes reach"],
])("%j would not do what it says, and is refused", (options, message) => {
  expect(() => checkStoreOptions(options)).toThrow(message);
});
