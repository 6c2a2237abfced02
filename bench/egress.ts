// What the egress proxy costs, beside a direct connection to the same test host.
import { startInternet } from "../test/egress/internet.js";
import { curlImage } from "../test/support/images.js";
import type { Rig } from "./rig.js";
import { BASELINE, OURS, quantile } from "./samples.js";
import { ThroughNode } from "./subject.js";

const DOWNLOAD_MIB = 256;
const REQUESTS = 200;
const RULES = { allowDomains: ["api.test", "files.test"], secrets: { KEY: "KEY" } };

export async function measureEgress(rig: Rig): Promise<undefined> {
  const internet = await startInternet();
  try {
    const { node, barista } = rig;
    const { args, env } = internet.nodeSettings;
    await node.restart("SIGTERM", {
      ...node.settings,
      args,
      env: { ...node.settings.env, ...env },
    });
    await barista.secrets.set("KEY", "the value of a secret", { domains: ["api.test"] });
    await measureTraffic(rig, internet.authority);
    await measureWakes(rig);
  } finally {
    await internet.close();
  }
}

async function measureTraffic({ barista, samples, rounds }: Rig, authority: string) {
  const image = await curlImage();
  const sides = { [OURS]: await barista.run(image, RULES), [BASELINE]: await barista.run(image) };
  const trusting = "mkdir -p /etc/ssl/certs; cat >>/etc/ssl/certs/ca-certificates.crt";
  for (const box of Object.values(sides)) await box.exec(trusting, { input: authority });
  const download = samples.aim(`A spliced download of ${DOWNLOAD_MIB} MiB`, { times: 1.43 });
  const request = samples.aim("A request with a secret, on an open connection", { more: 3 });

  // The first round warms the proxy.
  for (let round = -1; round < rounds; round++) {
    for (const [side, box] of Object.entries(sides)) {
      const timesOf = async (url: string) => {
        const line = `curl -sSf -o /dev/null -w '%{time_total}\\n' -H "X-Api-Key: $KEY" '${url}'`;
        const { exitCode, stdout, stderr } = await box.exec(line);
        if (exitCode !== 0) throw new Error(stderr);
        return stdout
          .trim()
          .split("\n")
          .map((seconds) => 1000 * Number(seconds));
      };
      const [downloadMs = 0] = await timesOf(`https://files.test/mib?${DOWNLOAD_MIB}`);
      const [, ...requestsMs] = await timesOf(`https://api.test/?[0-${REQUESTS}]`);
      if (round < 0) continue;
      samples.add(download, side, downloadMs);
      samples.add(request, side, quantile(requestsMs, 0.5));
    }
  }
}

async function measureWakes({ node, image, samples, rounds }: Rig) {
  const ruled = await ThroughNode.create(node, image, 16);
  await node.api.updateInstance({ instanceId: ruled.id, network: RULES });
  const sides = { [OURS]: ruled, [BASELINE]: await ThroughNode.create(node, image, 16) };
  for (const subject of Object.values(sides)) await subject.start();
  for (const [from, standbySeconds] of Object.entries({ disk: 0, standby: 600 })) {
    const row = `Wake from ${from}, 16 MiB, with rules and a secret`;
    for (let round = -1; round < rounds; round++) {
      for (const [side, subject] of Object.entries(sides)) {
        await node.pause(subject.id, { standbySeconds, requireMemory: true });
        await subject.settle();
        await (round < 0 ? subject.resume() : samples.time(row, side, () => subject.resume()));
        await subject.settle();
      }
    }
  }
}
