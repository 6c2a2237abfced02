import { readFileSync } from "node:fs";
import { afterAll, afterEach, expect } from "vitest";
import { siteAt } from "../gateway/web.js";
import { eventually, key } from "../support/driver.js";
import { type FleetNode, startFleet } from "../support/fleet.js";
import { nodeImage } from "../support/images.js";
import type { NodeSettings } from "../support/node.js";

const COUNTER = readFileSync(new URL("../workloads/counter.cjs", import.meta.url), "utf8");

/** Three nodes for the tests of a file. After each test, the witness must not have heard from two copies. */
export async function fleetForFile(settingsOf?: (n: number) => NodeSettings) {
  const fleet = await startFleet(3, settingsOf);
  const { nodes, witness } = fleet;
  afterAll(() => fleet.close());
  afterEach(async () => {
    await fleet.mend();
    await untilAllUp();
    await nodes[0].destroyAll();
    expect(witness.repeats.splice(0)).toEqual([]);
  });

  const untilAllUp = () =>
    eventually(
      async () =>
        (await nodes[2].api.listNodes({}).catch(() => undefined))?.nodes.filter((it) => !it.isLost)
          .length === 3,
    );
  const untilLost = ({ id }: FleetNode, asked: FleetNode) =>
    eventually(async () =>
      (await asked.api.listNodes({})).nodes.every((it) => it.isLost || it.info.nodeId !== id),
    );

  /** Runs workloads/counter.cjs. `next` asks it through a node's gateway, and checks that it has missed nothing. */
  async function runCounter(node: FleetNode, policy = {}, memMib = 256n) {
    const process = {
      startCmd: ["node", "-e", COUNTER],
      readyCmd: ["test", "-e", "/tmp/ready"],
      env: { WITNESS: witness.address },
    };
    const spec = await node.spec(await nodeImage(), {
      process,
      resources: { vcpu: 1, memMib, diskMib: 64n },
    });
    const value = { spec, policy: { ports: [{ port: 8000 }], ...policy } };
    const { instanceId: id } = await node.done(
      node.api.runInstance({ source: { case: "create", value }, ...key() }),
    );
    const { token } = await node.api.getEndpoint({ instanceId: id, port: 8000 });
    const siteOn = (via: FleetNode) => siteAt(via.gateway, `8000-${id}.localhost`);
    const ask = (via: FleetNode) => siteOn(via).json("/", { headers: { "barista-token": token } });
    let { secret, count } = await ask(node);
    const next = async (via: FleetNode) =>
      expect(await ask(via)).toMatchObject({ secret, count: ++count });
    const untilHeardFrom = ({ address }: FleetNode) =>
      eventually(() => address.startsWith(`${witness.lastFrom.get(secret)?.address}:`));
    return { id, secret, token, siteOn, ask, next, untilHeardFrom };
  }

  const move = (via: FleetNode, instanceId: string, { id }: FleetNode) =>
    via.done(via.api.moveInstance({ instanceId, node: id, ...key() }));
  return { ...fleet, runCounter, move, untilLost, untilAllUp };
}
