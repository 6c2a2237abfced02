import { expect, onTestFinished, test } from "vitest";
import { startEngine } from "../support/docker.js";
import { eventually, refusal } from "../support/driver.js";
import { nodeForTest } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { outsideHost } from "../support/outside-host.js";
import {
  dial,
  enterOwnNamespaces,
  host,
  hostListener,
  loopbackResolver,
  resolves,
} from "./support.js";

/** The node takes this range for the internet, so only Docker's rules stand before a container. */
const [BRIDGE, CONTAINER] = ["192.0.2.1/24", "192.0.2.2"];
const image = await busyboxImage();

test.each(["iptables-nft", "iptables-legacy"])(
  "instances and Docker share a host on %s",
  async (iptables) => {
    enterOwnNamespaces();
    const lockFile = `/var/tmp/barista-xtables-${process.pid}.lock`;
    process.env.XTABLES_LOCKFILE = lockFile;
    onTestFinished(() => void host(`rm -f ${lockFile}`));
    const rules = () => host(`${iptables} --wait --list-rules`);
    const node = await nodeForTest();
    const internet = await outsideHost();
    onTestFinished(internet.close);
    const port = await hostListener("127.0.0.1");
    const id = await node.run(image, { network: { allowHostPorts: [port] } });
    expect(rules()).not.toContain("bar");

    // Docker sets the policy only if it is the one to turn forwarding on.
    host("echo 0 >/proc/sys/net/ipv4/ip_forward");
    const engine = await startEngine({ cidr: BRIDGE, iptables, lockFile });
    onTestFinished(() => engine.close());
    expect(rules()).toContain("-P FORWARD DROP");
    await eventually(() => /-A bar\w+ -o docker0/.test(rules()));
    expect(await dial(node, id, internet.address)).toBe(internet.gateway);

    host(`tar -C /bin -cf ${node.dir}/image.tar busybox`);
    engine.docker("import", `${node.dir}/image.tar`, "busybox");
    const serve = (port) => `/busybox nc -ll -p ${port} -e /busybox echo container`;
    const command = ["/busybox", "sh", "-c", `${serve(81)} & ${serve(80)}`];
    engine.docker("run", "--detach", "--name=web", "--publish=8080:80", "busybox", ...command);
    await eventually(() => host(`busybox nc ${CONTAINER} 81 </dev/null || true`));
    expect(await dial(node, id, CONTAINER, 81, 1)).toBe("timed out");
    expect(await dial(node, id, internet.gateway, 8080)).toBe("refused");
    host(`${iptables} --wait --insert DOCKER-USER -p tcp --dport 81 -j ACCEPT`);
    expect(await dial(node, id, CONTAINER, 81)).toBe("container");

    // Docker's own traffic, out and in.
    const out = `/busybox sleep 1 | /busybox nc ${internet.address} 80`;
    expect(engine.docker("exec", "web", "/busybox", "sh", "-c", out)).toEqual([internet.gateway]);
    await eventually(() =>
      internet.inside(["busybox", "nc", internet.gateway, "8080"]).catch(() => ""),
    );

    // ufw also drops what comes to the host.
    await loopbackResolver("127.0.0.1");
    await node.kill();
    host(`${iptables} --wait -P INPUT DROP; ${iptables} --wait -A INPUT -i lo -j ACCEPT`);
    await node.launch();
    expect(await dial(node, id, node.subnet.replace("0/24", "1"), port)).toBe("host");
    expect(await resolves(node, id)).toBe(true);
    expect(rules().match(/-A FORWARD -j bar/g)).toHaveLength(1);

    const others = rules().replace(/.* bar.*\n/g, "");
    await node.destroy(id);
    await node.kill();
    expect(rules()).toBe(others);
    expect(node.log).not.toContain("iptables");
  },
);

test("a runtime without walls refuses a policy that needs them", async () => {
  enterOwnNamespaces();
  const engine = await startEngine();
  onTestFinished(() => engine.close());
  const node = await nodeForTest({ runtimes: ["fake"], env: engine.env });
  for (const network of [{ none: true }, { allowNets: ["10.0.0.0/8"] }]) {
    expect((await refusal(node.create(image, { network }))).reason).toBe("CAPABILITY_MISSING");
  }
});
