import { existsSync } from "node:fs";
import type { BundleStore } from "../../bundles/index.js";
import { withDeadline } from "../../core/deadline.js";
import { messageOf } from "../../core/errors.js";
import { pollUntil } from "../../host/processes.js";
import type { Paths } from "../local/paths.js";
import { type Accelerator, addBundle } from "./bundle.js";
import { bareMachine, coldStart } from "./command-line.js";
import { packInitramfs, TRIAL_PASSED } from "./initramfs.js";
import type { Installation } from "./installation.js";
import { Jail, killAll, monitorPath, userFor } from "./jail.js";
import { hostLimits } from "./machines.js";
import { Monitor } from "./monitor.js";

const TRIAL = "trial";
const TRIAL_RAM_MIB = 192n;
/** A working KVM needs well under a second, and a broken one may hang each start of the node. */
const TRIAL_TIMEOUT_MS = { kvm: 10_000, tcg: 300_000 };

export interface AcceleratorChoice {
  accelerator: Accelerator;
  /** What an operator is told about it. */
  description: string;
}

export interface TrialInputs {
  installation: Installation;
  bundles: BundleStore;
  paths: Paths;
}

export function emulated(reason: string): AcceleratorChoice {
  const description = `emulated, and so slow, on one core for each guest and without hardware isolation, because ${reason}`;
  return { accelerator: "tcg", description };
}

/** On many hosts /dev/kvm opens and a guest then dies, so only a boot proves KVM. */
export async function chooseAccelerator(inputs: TrialInputs): Promise<AcceleratorChoice> {
  if (!existsSync("/dev/kvm")) return emulated("this host has no /dev/kvm");
  return trialBoot("kvm", inputs).then(
    () => ({ accelerator: "kvm", description: "on KVM, which passed a trial boot" }),
    (error) => emulated(`a trial boot on KVM failed: ${messageOf(error)}`),
  );
}

/** Throws unless a guest gets as far as running programs, in a jail like an instance's. */
export async function trialBoot(accelerator: Accelerator, inputs: TrialInputs): Promise<void> {
  const { installation, bundles, paths } = inputs;
  const jail = new Jail(paths.runDir(TRIAL), paths.cgroup(TRIAL), userFor("0.0.0.0"));
  const clear = () => killAll(jail.cgroup).then(() => paths.cleanUp(TRIAL));
  await clear();
  try {
    await jail.prepare(bundles.path(await addBundle(bundles, installation, accelerator)));
    await jail.cgroup.create(hostLimits(1, TRIAL_RAM_MIB));
    await packInitramfs(jail.dir);
    const args = [...bareMachine(accelerator, 1, TRIAL_RAM_MIB), ...coldStart(accelerator)];
    jail.start(args, accelerator === "kvm");
    const failure = await runToEnd(jail, paths, TRIAL_TIMEOUT_MS[accelerator]).catch(messageOf);
    const output = await jail.lastOutput();
    if (output.includes(TRIAL_PASSED)) return;
    throw new Error(failure || output.split("\n").at(-1) || "the guest ended and printed nothing");
  } finally {
    await clear();
  }
}

async function runToEnd(jail: Jail, paths: Paths, timeoutMs: number): Promise<undefined> {
  await withDeadline(timeoutMs, new AbortController().signal, (signal) =>
    Monitor.with(monitorPath(jail.dir), signal, (monitor) => monitor.execute("cont")),
  ).catch(() => {
    // A QEMU that refused to start says why itself, and one that hangs runs out of time below.
  });
  await pollUntil("the guest to boot", timeoutMs, async () => !(await paths.isAlive(TRIAL)));
}
