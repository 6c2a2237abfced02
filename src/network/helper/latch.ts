// `nft flush ruleset` removes the walls, but spares a table that a process owns. The latch is such a
// table. It drops every packet of a guest that the walls have not marked, so without them none passes.
import { createRequire } from "node:module";
import type * as Koffi from "koffi";
import { run } from "../../host/programs.js";
import { CHECKED, LATCH_PRIORITIES } from "../firewall.js";
import { INNER_GATEWAY, renderInnerAddresses } from "../inner-addresses.js";
import { Subnet } from "../subnet.js";
import type { HelperSettings } from "./settings.js";

/** Makes the table, which lasts as long as this process. The program `nft` would take it along at its exit. */
export function holdLatch(settings: HelperSettings): void {
  const koffi: typeof Koffi = createRequire(import.meta.url)("koffi");
  const nftables = koffi.load("libnftables.so.1");
  const context = nftables.func("void *nft_ctx_new(uint32_t)")(0);
  nftables.func("int nft_ctx_buffer_error(void *)")(context);
  const load = nftables.func("int nft_run_cmd_from_buffer(void *, const char *)");
  if (load(context, renderLatch(settings)) === 0) return;
  const complaint: string = nftables.func("const char *nft_ctx_get_error_buffer(void *)")(context);
  throw new Error(complaint.split("\n", 1)[0]);
}

/** The processes that hold a latch for this node. Each latch is named after its own. */
export async function latchHolders({ table }: HelperSettings): Promise<number[]> {
  const names = (await run("nft", ["list", "tables"])).matchAll(/ (\w+)_latch_(\d+)/g);
  return [...names].filter(([, owner]) => owner === table).map(([, , pid]) => Number(pid));
}

/** It has the inner addresses as well as the walls do, so that a flush leaves guests within reach. */
function renderLatch({ table, linkPrefix, cidr, gateway }: HelperSettings): string {
  const links = `"${linkPrefix}*"`;
  // The mark goes again, since the host may route by marks of its own.
  const passChecked = `meta mark & ${CHECKED} != 0 meta mark set meta mark & ${~CHECKED >>> 0} accept`;
  return `
table inet ${table}_latch_${process.pid} {
  flags owner
  ${renderInnerAddresses(linkPrefix, new Subnet(cidr))}
  chain from_guests {
    type filter hook prerouting priority ${LATCH_PRIORITIES.prerouting}
    iifname != ${links} accept
    ${passChecked}
    # The node can still talk to its guests, and so finish what it was doing.
    ip daddr { ${INNER_GATEWAY}, ${gateway} } fib saddr . iif oif exists ct direction reply ct state established accept
    drop
  }
  chain to_guests {
    type filter hook forward priority ${LATCH_PRIORITIES.forward}
    oifname != ${links} accept
    ${passChecked}
    drop
  }
}
`;
}
