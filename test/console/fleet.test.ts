import { afterAll, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { cliFor } from "../cli/cli.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { startEtcd } from "../support/fleet.js";
import { pidsOf } from "../support/host.js";
import { freePort, startS3 } from "../support/s3.js";
import { livesOf, runSession } from "../support/session.js";
import { answer, follow, inspect, press, see, startBrowser } from "./browser.js";

const [s3, etcd, browser] = await Promise.all([startS3(), startEtcd("127.0.0.1"), startBrowser()]);
afterAll(() => Promise.all([s3.close(), etcd.close(), browser.close()]));
const member = (...args: string[]) =>
  nodeForFile({
    env: s3.env,
    args: [
      "--store",
      "s3://sessions/console",
      ...etcd.args,
      "--advertise",
      `127.0.0.1:${freePort()}`,
      ...args,
    ],
  });
const there = await member("--lost-after", "8s");
const here = await member("--console", `127.0.0.1:${freePort()}`);

test("the console of one node backs up, moves and recovers the instances of another", async () => {
  const [hereId, thereId] = await Promise.all(
    [here, there].map(async (it) => (await it.api.getNodeInfo({})).nodeId),
  );
  const id = await runSession(there);
  const lives = await livesOf(there, id);
  const page = await browser.open(await cliFor(here.socket).barista("console"));
  await see(page, "Sign out");
  const moveTo = async (node: string) => {
    await press(page, "Move");
    await answer(page, { Node: node });
    expect((await here.get(id)).nodeId).toBe(node);
  };
  await page.goto(`/instances/${id}`);
  await moveTo(hereId);
  await moveTo(thereId);
  await press(page, "Back up");
  await see(page, "The backup is in the bucket");
  await inspect(page, "backed-up");

  await there.kill("SIGKILL");
  await here.until(id, ({ held }) => held);
  await follow(page, "Node");
  await page.getByRole("row", { name: new RegExp(`lost.*${thereId}`) }).waitFor();
  await inspect(page, "fleet");
  await page.goto(`/instances/${id}`);
  await press(page, "Recover");
  await inspect(page, "recover");
  await answer(page);
  expect(await here.get(id)).toMatchObject({ state: InstanceState.PAUSED, nodeId: hereId });

  await there.launch();
  await eventually(() => pidsOf(id).length === 0);
  await here.resume(id, { requireMemory: true });
  expect([await livesOf(here, id), browser.mishaps]).toEqual([lives, []]);
});
