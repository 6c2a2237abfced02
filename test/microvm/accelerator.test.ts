import { cp, mkdtemp, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { afterAll, expect, test } from "vitest";
import { BundleStore } from "../../src/bundles/index.js";
import { remove } from "../../src/host/files.js";
import { Paths } from "../../src/runtimes/local/paths.js";
import { chooseAccelerator, trialBoot } from "../../src/runtimes/microvm/accelerator.js";
import { addBundle } from "../../src/runtimes/microvm/bundle.js";
import { findInstallation, KERNEL_DIR } from "../../src/runtimes/microvm/installation.js";
import { refusal } from "../support/driver.js";
import { nodeForTest } from "../support/fixtures.js";
import { heldFor } from "../support/host.js";
import { busyboxImage } from "../support/images.js";

const dir = await mkdtemp("/var/tmp/barista-trial-");
afterAll(() => remove(dir));
const inputs = {
  installation: await findInstallation(),
  bundles: new BundleStore(join(dir, "bundles")),
  paths: new Paths(basename(dir), dir),
};

test("a trial passes only if a guest really boots, and leaves nothing", async () => {
  await trialBoot("tcg", inputs);

  const kernelDir = join(dir, "kernel");
  await cp(KERNEL_DIR, kernelDir, { recursive: true });
  await writeFile(join(kernelDir, "vmlinuz"), "no kernel");
  const broken = { ...inputs, installation: await findInstallation(kernelDir) };
  await expect(trialBoot("tcg", broken)).rejects.toThrow("kernel");
  expect(await chooseAccelerator(broken)).toEqual({
    accelerator: "tcg",
    description: expect.stringMatching(/without hardware isolation, because .*kvm/i),
  });
  expect(heldFor(basename(dir))).toEqual([]);
});

test("the accelerator is part of the bundle", async () => {
  const refOn = (accelerator) => addBundle(inputs.bundles, inputs.installation, accelerator);
  expect(await refOn("kvm")).not.toBe(await refOn("tcg"));
});

test("a node claims hardware isolation exactly if its trial on KVM passed", async () => {
  const node = await nodeForTest({ runtimes: ["microvm"], triesKvm: true });
  const [{ capabilities, healthDetail }] = (await node.api.getNodeInfo({})).runtimes;
  const demand = node.run(await busyboxImage(), {}, { requireHardwareIsolation: true });
  if (capabilities.hardwareIsolation) {
    expect(healthDetail).toContain("passed a trial boot");
    const id = await demand;
    expect(await node.sh(id, "dmesg")).toContain("Hypervisor detected: KVM");
    await node.stop(id);
    await node.restart("SIGTERM", { runtimes: ["microvm"] });
    await expect(node.start(id)).rejects.toThrow("requires hardware isolation");
  } else {
    expect(healthDetail).toMatch(/emulated.*(no \/dev\/kvm|trial boot on KVM failed)/);
    expect((await refusal(demand)).reason).toBe("CAPABILITY_MISSING");
  }
});

test("a host without the kernel is told how to get it", async () => {
  await expect(findInstallation(join(dir, "none"))).rejects.toThrow("barista setup --microvm");
});
