import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { NetworkPolicySchema } from "../gen/barista/node/v1alpha1/network_pb.js";
import { checkedDomain } from "./domains.js";
import { Range } from "./range.js";
import { standingOf } from "./walls.js";

test.each([
  ["203.0.113.9", {}, "public"],
  ["169.254.7.7", {}, "private"],
  ["169.254.7.7", { allowNets: ["0.0.0.0/0"] }, "private"],
  ["169.254.7.7", { allowNets: ["169.254.7.7"] }, "opened"],
  ["10.250.2.3", { allowNets: ["10.0.0.0/8"] }, "opened"],
  ["10.250.2.3", { allowNets: ["10.250.2.3"], denyNets: ["10.0.0.0/8"] }, "denied"],
  ["0.0.0.0", { allowNets: ["0.0.0.0/0"] }, "never"],
  ["198.18.0.9", { allowNets: ["198.18.0.9"] }, "never"],
])("for the proxy, %s under %j is %s", async (address, rules, standing) => {
  const policy = create(NetworkPolicySchema, rules);
  expect(await standingOf(address, policy, Range.parse("198.18.0.0/19"))).toBe(standing);
});

test.each([
  [" API.Example.com. \r", "api.example.com"],
  ["*.Bücher.example", "*.xn--bcher-kva.example"],
])("the domain %j is %s", (typed, stored) => {
  expect(checkedDomain(typed)).toBe(stored);
});

test.each([
  "https://a.example",
  "a.example:443",
  "a.example/x",
  "*",
  "a.*.example",
  "a,b",
  "10.0.0.1",
  "127.1",
  "0x7f000001",
  "",
])("%j is no domain", (typed) => {
  expect(() => checkedDomain(typed)).toThrow("is not a domain");
});
