import { existsSync, readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { afterEach, beforeAll, expect, test } from "vitest";
import { EventType, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually } from "../support/driver.js";
import { IS_REAL_HYPEMAN } from "../support/extent.js";
import { pidsOf, read } from "../support/host.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();
const isV2 = existsSync("/sys/fs/cgroup/cgroup.controllers");

/** More than an instance of 64 MiB may have, until it is seen. */
const TAKE_MEMORY = "dd if=/dev/zero of=/dev/null bs=256M";
/** A small kernel refuses that outright, unless it is told not to. */
const OVERCOMMIT = "echo 1 >/proc/sys/vm/overcommit_memory;";
const TAKE_PROCESSES = "for n in $(seq 135); do usleep 999000000 >/dev/null 2>&1 & done";
const fill = (path, mib) => `dd if=/dev/zero of=${path} bs=1M count=${mib}`;

/** Reads the kernel's own figures for a running instance, also after its processes have ended. */
function cgroupOf(id) {
  const groups = readFileSync(`/proc/${Math.min(...pidsOf(id))}/cgroup`, "utf8");
  return (file, key = "") => {
    const controller = isV2 ? "" : file.split(".")[0];
    const [, path] = new RegExp(`[:,]${controller}(?:,\\w+)*:(/.*)`).exec(groups);
    const text = readFileSync(`/sys/fs/cgroup/${controller}${path}/${file}`, "utf8");
    return Number(new RegExp(`^${key} ?(\\d+)`, "m").exec(text)[1]);
  };
}

onEachRuntime(({ node, can, runtime }) => {
  /** hypeman keeps its cgroups to itself, and has no limit of processes. */
  const isLocal = runtime !== "hypeman";
  /** The control, in which the same actions succeed, and the sibling that must come to no harm. */
  let roomy: string;
  beforeAll(async () => {
    roomy = await node.run(image, { resources: { memMib: 512n, vcpu: 2 } });
    await node.sh(roomy, "echo unharmed >/tmp/memory");
  });
  afterEach(async () => expect(await node.sh(roomy, "cat /tmp/memory")).toBe("unharmed"));

  const tight = (rest = {}) => {
    const resources = { memMib: 64n, vcpu: 1, ...(can.diskQuota && { diskMib: 16n }) };
    return node.run(image, { resources, ...rest });
  };
  const hungry = () => {
    const line = `${runtime === "hypeman" ? OVERCOMMIT : ""} until [ -e /go ]; do sleep 0.2; done; sleep 1; exec ${TAKE_MEMORY}`;
    return tight({ process: { startCmd: ["sh", "-c", line] } });
  };
  const pauseAndResume = (id) => node.pause(id).then(() => node.resume(id));
  const stopDetail = async (id) =>
    (await node.untilState(id, InstanceState.STOPPED)).stopReason.detail;
  const isReport = ({ type, opId }) => type === EventType.DEGRADATION && !opId;
  const untilReported = (id, text) =>
    node.events(id, (event) => isReport(event) && event.message.includes(text));

  test("a fork bomb and a full disk are refused, are reported once, and cost no session", async () => {
    await node.sh(roomy, `${fill("/big", 32)} && ${fill("/run/big", 65)} && rm /big /run/big`);
    await node.sh(roomy, TAKE_PROCESSES);
    await node.exec(roomy, ["killall", "usleep"]);

    const id = await tight();
    await pauseAndResume(id);
    const refusalOf = async (line) => (await node.exec(id, ["sh", "-c", line])).stderr;
    // The stand-in mounts /dev/shm itself, and knows no mem_mib to hold it to.
    const big = runtime === "hypeman" && !IS_REAL_HYPEMAN ? "/run/big" : "/dev/shm/big";
    expect(await refusalOf(`${fill(big, 65)}; rm ${big}`)).toContain("No space left");
    await node.sh(id, "echo kept >/tmp/memory");
    if (can.diskQuota) {
      expect(await refusalOf(fill("/big", 32))).toContain("No space left");
      await untilReported(id, "disk_mib is 16");
    }
    if (can.liveCheckpoint) await node.checkpoint(id);

    if (isLocal) {
      expect(await refusalOf(TAKE_PROCESSES)).toContain("Resource temporarily unavailable");
      await untilReported(id, "limit of 128 processes");
      await eventually(async () => (await node.exec(id, ["pidof", "usleep"])).code === 1);
    }
    expect((await node.exec(id, ["cat", "/tmp/memory"])).stdout).toBe("kept\n");

    const { opId } = await node.stop(id);
    const events = await node.events(id, (event) => event.opId === opId);
    expect(events.filter(isReport)).toHaveLength(Number(can.diskQuota) + Number(isLocal));
  });

  // The stand-in's guests are no VMs. Its own tests read the sizes that it is asked for.
  if (runtime === "hypeman" && !IS_REAL_HYPEMAN) return;

  test("CPU time is held to vcpu, on any of the host's CPUs", async () => {
    const id = await tight();
    const cpusSeen = (instanceId) => node.sh(instanceId, "nproc");
    // A container shares the engine's kernel, and sees all of its CPUs.
    if (runtime !== "fake") expect([await cpusSeen(id), await cpusSeen(roomy)]).toEqual(["1", "2"]);
    if (!isLocal) return;
    await pauseAndResume(id);

    const [cgroup, quotaFile] = [cgroupOf(id), isV2 ? "cpu.max" : "cpu.cfs_quota_us"];
    expect([cgroup(quotaFile), cgroupOf(roomy)(quotaFile)]).toEqual([100_000, 200_000]);
    // One of the launcher's short-lived programs may end in between.
    const allowed = (pid) => /Cpus_allowed:.*/.exec(read(`/proc/${pid}/status`))?.[0] ?? [];
    expect(new Set(pidsOf(id).flatMap(allowed))).toEqual(new Set([allowed("self")]));

    // A busy host may never offer two CPUs, so throttling itself cannot be demanded. The bound can.
    const periods = () => cgroup("cpu.stat", "nr_periods");
    const seconds = async () =>
      (await node.api.getStats({ instanceId: id })).instances[0].usage.cpuSeconds;
    await node.sh(id, "for n in 1 2; do timeout 60 sh -c 'while :; do :; done' >&- 2>&- & done");
    const [firstPeriod, before] = [periods(), await seconds()];
    await eventually(() => periods() >= firstPeriod + 15);
    const used = (await seconds()) - before;
    expect(used).toBeGreaterThan(0);
    expect(used).toBeLessThan(0.1 * (periods() - firstPeriod + 3));
    await node.destroy(id);
  });

  test("memory that runs out is named as the cause, and a checkpoint does not lift the limit", async () => {
    await node.sh(roomy, `${TAKE_MEMORY} count=1`);
    const id = await hungry();
    if (can.liveCheckpoint) await node.checkpoint(id);
    if (runtime === "runsc") {
      const limit = () => cgroupOf(id)(isV2 ? "memory.high" : "memory.limit_in_bytes");
      await eventually(() => limit() === (64 + 2 + 256) * 2 ** 20);
    }
    // Swap is either forbidden, or counted within the same limit.
    if (isLocal) {
      const cgroup = cgroupOf(id);
      expect(cgroup(isV2 ? "memory.swap.max" : "memory.memsw.limit_in_bytes")).toBe(
        isV2 ? 0 : cgroup("memory.limit_in_bytes"),
      );
    }
    await node.exec(id, ["touch", "/go"]).catch(() => {});
    expect(await stopDetail(id)).toContain("ran out of memory: mem_mib is 64");
  });

  test("memory that runs out after a resume, while no node runs, is named by the next", async () => {
    const id = await hungry();
    await pauseAndResume(id);
    await node.exec(id, ["touch", "/go"]).catch(() => {});
    await node.kill("SIGKILL");
    await setTimeout(3000);
    await node.launch();
    expect(await stopDetail(id)).toContain("ran out of memory: mem_mib is 64");
  });

  if (runtime === "runsc") {
    test("a guest that has stopped its agent is lent memory for a while, and then ended", async () => {
      const id = await tight();
      const hog = "dd if=/dev/zero bs=400M count=1 | usleep 999000000";
      await node
        .exec(id, ["sh", "-c", `(sleep 0.5; kill -STOP $PPID; ${hog}) >&- 2>&- &`])
        .catch(() => {});
      expect(await stopDetail(id)).toMatch(/was ended, after the instance ran out of memory/);
    });
  }

  test("many small processes that fill the memory cost some of them, and not the session", async () => {
    const id = await tight();
    await node.sh(id, "echo kept >/tmp/memory");
    // Each is smaller than the guest agent, and waits with its memory until the pipe is read.
    const hog = "dd if=/dev/zero bs=12M count=1 | usleep 999000000";
    await node.exec(id, ["sh", "-c", `for n in $(seq 16); do ${hog} & done >&- 2>&-`]);
    await untilReported(id, "ran out of memory");
    await node.exec(id, ["killall", "usleep"]);
    expect(await node.sh(id, "cat /tmp/memory")).toBe("kept");
  });
});
