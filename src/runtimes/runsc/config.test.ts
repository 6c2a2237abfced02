import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { ResourcesSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { RunDir } from "../local/run-dir.js";
import { containerConfig, startFlags } from "./config.js";

const resources = create(ResourcesSchema, { memMib: 512n, diskMib: 1024n });
const options = { hostname: "one", argv: ["agent"], env: {}, resources };

test.each([20240729, 20260817])(
  "a bundle of release 0.1.0 with gVisor %i keeps its mounts, limits and flags",
  (release) => {
    const traits = { release, backgroundRestore: false };
    const config = containerConfig(new RunDir("/run"), { ...options, traits });
    const inMemory = (destination: string, mode: number) => ({
      destination,
      type: "tmpfs",
      options: ["nosuid", "nodev", `mode=${mode}`, "size=536870912"],
    });
    expect(config).toMatchObject({
      annotations: undefined,
      process: {
        capabilities: { bounding: expect.not.arrayContaining(["CAP_NET_RAW"]) },
        rlimits: [{ type: "RLIMIT_NOFILE" }, { type: "RLIMIT_NPROC", hard: 288, soft: 256 }],
      },
      mounts: [
        { destination: "/proc" },
        ...[inMemory("/tmp", 1777), inMemory("/run", 755), inMemory("/dev/shm", 1777)],
        ...[{ source: "/run/bundle/guest" }, { source: "/run/boot" }],
      ],
    });
    expect(startFlags(traits)).toEqual([]);
  },
);
