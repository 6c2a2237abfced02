// The console's list with 10,000 paused instances, beside one with 100.
import { run } from "../src/host/programs.js";
import { Subnet } from "../src/network/subnet.js";
import { see, startBrowser } from "../test/console/browser.js";
import { startNode } from "../test/support/node.js";
import type { Rig } from "./rig.js";
import { multiply, SIDES } from "./sleepers.js";
import { ThroughNode } from "./subject.js";

export async function measureConsole({ image, runsc, samples, rounds }: Rig) {
  const browser = await startBrowser();
  for (const { side, count, subnet } of SIDES) {
    const node = await startNode({
      args: ["--subnet", subnet],
      env: { BARISTA_RUNSC: runsc.path },
    });
    try {
      const subject = await ThroughNode.create(node, image, 16, {}, [], ["sleep", "1000"]);
      await node.start(subject.id);
      await subject.pause();
      await node.kill();
      await multiply(node, subject.id, count - 1, new Subnet(subnet));
      await node.launch();
      const page = await browser.open((await node.api.createConsoleLink({})).url);
      const all = `${count.toLocaleString("en")} instances`;
      await see(page, all);
      const time = (what: string, work: () => Promise<unknown>, shown: string) =>
        samples.time(`The console with 10,000, and with 100: ${what}`, side, () =>
          work().then(() => see(page, shown)),
        );
      const search = page.getByLabel("Search");
      for (let round = 0; round < rounds; round++) {
        await time("opening the list", () => page.reload(), all);
        await time("a search", () => search.fill(subject.id), "1 instance");
        await time("clearing the search", () => search.fill(""), all);
      }
      await page.close();
    } finally {
      // Destroying them one by one would take minutes, and none has a sandbox.
      await node.kill();
      await run("rm", ["-rf", node.dir], { timeoutMs: 600_000 });
    }
  }
  await browser.close();
  return undefined;
}
