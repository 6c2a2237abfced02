import { expect, test } from "vitest";
import { renderFirewall } from "./firewall.js";
import { Subnet } from "./subnet.js";
import { renderTranslations } from "./translation.js";

/** NF_IP_PRI_CONNTRACK_DEFRAG in Linux. */
const JOINS_FRAGMENTS = -400;

test("a guest's source is translated, and then checked, before its fragments can meet another's", () => {
  const subnet = new Subnet("198.18.0.0/19");
  const link = { address: "198.18.0.9", guestAddress: "198.18.0.8" };
  const rules =
    renderFirewall({ table: "walls", linkPrefix: "bar", subnet, grants: [] }) +
    renderTranslations("forks", new Map([["bar0009", link]]));
  const priorityOf = (chain: string) =>
    Number(new RegExp(`chain ${chain} {\\s+type .* priority (.*)`).exec(rules)?.[1]);

  expect(priorityOf("check_source")).toBeLessThan(JOINS_FRAGMENTS);
  for (const chain of ["from_inner", "from_forks"])
    expect(priorityOf(chain)).toBeLessThan(priorityOf("check_source"));
});
